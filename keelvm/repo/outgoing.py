"""Making the clone that goes into a guest.

The host packs and indexes it, so that the guest only has to check it out.
"""

import os
import re
import shlex
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from ..errors import RepoError
from .git import Repository

UNCOMMITTED = "Uncommitted changes from your working tree"

_GITLINK = "160000 "
_NAMED = 3


class Clone(NamedTuple):
    source: Repository
    folder: Path  # It has .git, and the ignored files that were asked for.
    head: str | None  # The commit that the source is at, unless it has none yet.
    base: str | None  # That with the uncommitted changes, which is the clone's HEAD.
    submodules: list[str]
    notes: list[str]  # What stays behind.


@contextmanager
def clone(source: Repository, include: Sequence[str] = ()) -> Iterator[Clone]:
    """`include` has paths or git's patterns, from the folder that `source` was given."""
    if isinstance(include, str):
        raise TypeError("include takes a list, and not one item")
    with source.on_scratch() as (view, scratch):
        with suppress(FileNotFoundError):  # With its time, by which git tells what is unchanged.
            shutil.copy2(source.path("index"), scratch / "index")
        (folder := scratch / "clone").mkdir()
        ignored = _include(view, include)
        view.git("add", "--update", fine=(0,) if (scratch / "index").exists() else (0, 128))
        head, identity = source.commit("HEAD"), _identity(source)
        base = _with_changes(view, head, identity)
        is_partial = bool(source.setting("--get-regexp", r"^remote\..*\.promisor$", "true"))
        ends = [head] if head and is_partial else _shallow_ends(source)
        refs = {} if is_partial else _merged_refs(source, head)
        _write(view, folder / ".git", source.current_branch(), base, refs, ends)
        _write_settings(view, folder / ".git", identity)
        submodules, notes = _add_submodules(view, folder)
        # For gather.sh, which keeps these out of the work, and tells if one has changed.
        (folder / ".git/keelvm-included").write_bytes(
            b"".join(os.fsencode(f"{n}\n") for n in ignored)
        )
        with open(folder / ".git/info/exclude", "ab") as patterns:
            patterns.writelines(
                re.sub(rb"[][*?\\ ]", rb"\\\g<0>", os.fsencode(f"/{n}\n")) for n in ignored
            )
        for name in ignored:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(source.top / name, folder / name, follow_symlinks=False)
        if ignored:
            notes.append(f"sent though git ignores it: {_some(view, ignored)}")
        notes += ["this is a partial clone, so only its last commit goes in"] * is_partial
        yield Clone(source, folder, head, base, submodules, [*_left_out(view, ignored), *notes])


def _include(view: Repository, patterns: Sequence[str]) -> list[str]:
    """Untracked files join the index. Ignored ones are returned, since no commit may have them."""
    ignored: list[str] = []
    for pattern in patterns:
        spec = pattern if os.path.isabs(pattern) else view.prefix + pattern
        if not view.git("ls-files", "--cached", "--others", "--directory", "--", spec):
            raise RepoError(f"{pattern} cannot be included: no file in {view.top} matches it")
        others = ("ls-files", "-z", "--others", "--exclude-standard")
        # So a folder of new source does not bring its .env along.
        new = view.names(*others, "--", spec)
        found = [] if new else view.names(*others, "--ignored", "--", spec)
        if found and Path(view.top, spec).is_dir() and view.git("ls-files", "--", spec):
            found = []
        if nested := next((name for name in (*found, *new) if name.endswith("/")), None):
            raise RepoError(f"{nested} cannot be included: it is a repository of its own")
        if odd := next((name for name in found if "\n" in name), None):
            raise RepoError(f"{odd!r} cannot be included: its name has a line break")
        view.git("update-index", "--add", "-z", "--stdin", feed=os.fsencode("\0".join(new)))
        ignored += found
    return list(dict.fromkeys(ignored))


def _identity(source: Repository) -> dict[str, str]:
    defaults = {"name": "keelvm", "email": "keelvm@localhost"}
    return {key: source.setting(f"user.{key}") or value for key, value in defaults.items()}


def _with_changes(view: Repository, head: str | None, identity: dict[str, str]) -> str | None:
    tree = view.text("write-tree")
    if tree == view.text("rev-parse", f"{head}^{{tree}}") if head else not view.git("ls-files"):
        return head
    env = {
        f"GIT_{role}_{key.upper()}": value
        for role in ("AUTHOR", "COMMITTER")
        for key, value in identity.items()
    }
    parent = ["-p", head] if head else []
    made = view.git("commit-tree", "--no-gpg-sign", *parent, "-m", UNCOMMITTED, tree, env=env)
    return made.decode().strip()


def _shallow_ends(source: Repository) -> list[str]:
    return path.read_text().split() if (path := source.path("shallow")).exists() else []


def _merged_refs(source: Repository, head: str | None) -> dict[str, str]:
    """The refs within HEAD's history. `git describe` and `git diff main` need them."""
    if not head:
        return {}
    kinds, form = ("refs/heads", "refs/remotes", "refs/tags"), "--format=%(refname) %(objectname)"
    lines = source.text("for-each-ref", f"--merged={head}", form, *kinds).split("\n")
    return dict(line.rpartition(" ")[::2] for line in lines if line)


def _write(
    view: Repository,
    into: Path,
    branch: str | None,
    commit: str | None,
    refs: dict[str, str],
    ends: Sequence[str],
) -> None:
    """Write a .git folder by hand, in a layout that a guest's git of any age reads."""
    for name in ("objects/pack", "refs", "info"):
        (into / name).mkdir(parents=True)
    (into / "HEAD").write_bytes(os.fsencode(f"ref: {branch}\n" if branch else f"{commit}\n"))
    config = "[core]\n\tbare = false\n"
    if (algorithm := view.setting("extensions.objectFormat")) not in ("", "sha1"):
        config += f"\trepositoryformatversion = 1\n[extensions]\n\tobjectFormat = {algorithm}\n"
    (into / "config").write_text(config)
    if not commit:
        return
    refs = refs | dict.fromkeys(filter(None, (branch, "refs/keelvm/put")), commit)
    listed = "".join(f"{target} {name}\n" for name, target in refs.items())
    (into / "packed-refs").write_bytes(os.fsencode(listed))
    if ends:
        (into / "shallow").write_text("".join(f"{end}\n" for end in ends))
    wanted = [*(f"--shallow {end}" for end in ends), *set(refs.values())]
    # Deltas that exist are kept. Looking for new ones would cost more than it saves on the way.
    options = ["--revs", "--quiet", "--window=0", "--delta-base-offset", "--compression=1"]
    view.git("pack-objects", *options, into / "objects/pack/pack", feed="\n".join(wanted).encode())


def _write_settings(view: Repository, into: Path, identity: dict[str, str]) -> None:
    """Who commits, and what the user ignores, so that the work looks as if it was done here."""
    for key, value in identity.items():
        view.git("config", "--file", into / "config", f"user.{key}", value)
    default = Path(os.environ.get("XDG_CONFIG_HOME") or "~/.config").expanduser() / "git/ignore"
    files = (view.top / (view.setting("--path", "core.excludesFile") or default),)
    texts = [file.read_bytes() for file in (*files, view.path("info/exclude")) if file.is_file()]
    (into / "info/exclude").write_bytes(b"".join(text + b"\n" for text in texts))


def _add_submodules(view: Repository, folder: Path) -> tuple[list[str], list[str]]:
    """Each goes in as the one commit that it has checked out. Returns their paths, and notes."""
    paths, notes = [], []
    for entry in view.names("ls-files", "-z", "--stage"):
        if not entry.startswith(_GITLINK):
            continue
        name = entry.partition("\t")[2]
        if not (view.top / name / ".git").exists():
            notes.append(f"the submodule {name} is not checked out, so it stays empty")
            continue
        with (source := Repository(view.top / name)).on_scratch() as (inner, _):
            if not (head := source.commit("HEAD")):
                continue
            if source.git("status", "--porcelain", "--untracked-files=no"):
                notes.append(f"uncommitted changes in the submodule {name} stay behind")
            _write(inner, folder / name / ".git", None, head, {}, [head])
            inner.git("read-tree", head)
            deeper, more = _add_submodules(inner, folder / name)
        paths += [name, *(f"{name}/{path}" for path in deeper)]
        notes += more
    return paths, notes


def _some(view: Repository, names: Sequence[str]) -> str:
    shown = [shlex.quote(os.path.relpath(name, view.prefix or ".")) for name in names[:_NAMED]]
    return ", ".join([*shown, *["..."] * (len(names) > _NAMED)])


def _left_out(view: Repository, included: Sequence[str]) -> Iterator[str]:
    # A folder counts as one, or this would walk all of node_modules.
    others = view.names("ls-files", "-z", "--others", "--directory", "--no-empty-directory")
    sent = {*included, *(f"{up}/" for name in included for up in Path(name).parents)}
    if others := [name for name in others if name not in sent]:
        folders = sum(name.endswith("/") for name in others)
        counts = {"file": len(others) - folders, "folder": folders}
        what = " and ".join(f"{n} {word}{'s' * (n > 1)}" for word, n in counts.items() if n)
        named = f"{what} ({_some(view, others)})"
        yield f"left behind as untracked or ignored: {named}. To send one: --include PATH"
    if count := len(view.names("ls-files", "-z", ":(attr:filter=lfs)")):
        yield f"Git LFS's content stays behind, so {count} of the files are only its pointers"
