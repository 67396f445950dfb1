"""From text and the names of keys to X's numbers for them, which are called keysyms."""

import re
import unicodedata

_SHIFT = 0xFFE1
_UNICODE = 0x0100_0000
# X's own names, and those that people and models write. None has a capital, `_` or `-`.
_NAMES = {
    "shift shiftl": _SHIFT,
    "ctrl control controll": 0xFFE3,
    "alt altl option": 0xFFE9,
    "super superl meta cmd command win": 0xFFEB,
    "enter return": 0xFF0D,
    "tab": 0xFF09,
    "esc escape": 0xFF1B,
    "backspace": 0xFF08,
    "delete del": 0xFFFF,
    "insert": 0xFF63,
    "home": 0xFF50,
    "end": 0xFF57,
    "pageup prior": 0xFF55,
    "pagedown next": 0xFF56,
    "left arrowleft": 0xFF51,
    "up arrowup": 0xFF52,
    "right arrowright": 0xFF53,
    "down arrowdown": 0xFF54,
    "menu": 0xFF67,
    "print": 0xFF61,
    "space": ord(" "),
    "plus": ord("+"),
    "minus": ord("-"),
    "equal": ord("="),
    "comma": ord(","),
    "period": ord("."),
    "slash": ord("/"),
}
_BY_NAME = {name: keysym for names, keysym in _NAMES.items() for name in names.split()}
_BY_NAME |= {f"f{number}": 0xFFBD + number for number in range(1, 13)}
_TYPED = {"\n": _BY_NAME["enter"], "\t": _BY_NAME["tab"]}
_SHIFTED = str.maketrans("`1234567890-=[]\\;',./", '~!@#$%^&*()_+{}|:"<>?')


def for_text(text: str) -> list[int]:
    return [_for_character(character) for character in re.sub("\r\n?", "\n", text)]


def for_combination(keys: str) -> list[int]:
    """The keysyms of a text such as "ctrl+shift+t", in the order in which they go down."""
    *held, last = map(_for_name, re.split(r"(?<=[^+])\+", keys))
    if held and last < 0x7F:
        # The server presses or lifts Shift to get the very character that it is asked for.
        letter = chr(last).lower()
        last = ord(letter.upper().translate(_SHIFTED) if _SHIFT in held else letter)
    return [*held, last]


def _for_name(name: str) -> int:
    if len(name := name.strip() or name) == 1:
        return _for_character(name)
    if keysym := _BY_NAME.get(re.sub("[-_ ]", "", name.lower())):
        return keysym
    known = ", ".join(names.split()[0] for names in _NAMES)
    raise ValueError(f"{name[:50]!r} is no key: give a character, f1 to f12, or one of {known}")


def _for_character(character: str) -> int:
    if character in _TYPED:
        return _TYPED[character]
    if unicodedata.category(character) in ("Cc", "Cs"):
        raise ValueError(f"{character!r} cannot be typed: for a key such as Escape, use `press`")
    return code if (code := ord(character)) < 0x100 else _UNICODE | code
