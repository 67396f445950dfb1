"""Small git repositories for tests."""

import hashlib
import subprocess
from pathlib import Path

IDENTITY = ["-c", "user.name=test", "-c", "user.email=test@example.test"]


def git(folder, *words, **options):
    command = ["git", "-C", folder, *IDENTITY, "-c", "protocol.file.allow=always", *words]
    return subprocess.check_output(command, text=True, errors="replace", **options).strip()


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def commit(folder, files, message="Change"):
    write(folder, files)
    git(folder, "add", "--", *files)
    git(folder, "commit", "--quiet", "--message", message)
    return git(folder, "rev-parse", "HEAD")


def make(folder, files=None, *options):
    folder.mkdir(parents=True, exist_ok=True)
    git(folder, "init", "--quiet", "--initial-branch=main", *options)
    if files != {}:
        commit(folder, files or {"a.txt": "one\n", ".gitignore": ".env\n"}, "Begin")
    return folder


def branches(folder):
    return git(folder, "for-each-ref", "--format=%(refname:short)", "refs/heads").split()


def fingerprint(folder):
    """Of every file, git's own among them."""
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {str(p.relative_to(folder)): hashlib.sha256(p.read_bytes()).digest() for p in files}
