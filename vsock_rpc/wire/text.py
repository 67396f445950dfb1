"""Making a guest's text safe to show, since control characters would steer a terminal."""


def printable(text: str, keep: str = "") -> str:
    """Write each character that is neither printable nor in `keep` as a Python escape."""
    return "".join(c if c.isprintable() or c in keep else repr(c)[1:-1] for c in text)


def printable_lines(text: str) -> str:
    """Like `printable`, but keep line breaks and tabs."""
    return printable(text.replace("\r\n", "\n"), keep="\n\t")
