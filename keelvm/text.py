"""Text that came from a guest."""


def printable(text: str) -> str:
    """It must not steer the terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
