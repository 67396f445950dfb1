"""Reading the files that a build is given as text."""

from pathlib import Path

from ..errors import SandboxError

MAX_TEXT = 1 << 20


def read_text(path: Path) -> str:
    """Without a BOM, and with LF for CRLF."""
    if not path.is_file():
        raise SandboxError(f"there is no file {path}")
    try:
        with open(path, encoding="utf-8-sig") as file:
            text = file.read(MAX_TEXT + 1)
    except UnicodeDecodeError as error:
        raise SandboxError(f"{path}: save it as UTF-8 ({error})") from None
    if "\0" in text:
        raise SandboxError(f"{path}: save it as UTF-8 (it has a NUL)")
    if len(text) > MAX_TEXT:
        raise SandboxError(f"{path}: larger than 1 MiB")
    return text


def read_inside(folder: Path, path: Path) -> str:
    """As `read_text`. A link in a stranger's folder must not bring in a file of the user's."""
    is_theirs = path.parent.resolve().is_relative_to(folder.resolve())
    if is_theirs and not path.resolve().is_relative_to(folder.resolve()):
        raise SandboxError(f"{path} is a link that leads out of {folder}")
    return read_text(path)


def read_ignored(folder: Path, dockerfile: Path) -> str:
    lists = dockerfile.with_name(f"{dockerfile.name}.dockerignore"), folder / ".dockerignore"
    return next((read_inside(folder, path) for path in lists if path.exists()), "")
