"""What a hollow module is filled with: names that can be imported, and fail when they are used."""

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import NoReturn


class HollowError(RuntimeError):
    """Not an `AttributeError` or a `TypeError`, which callers take for an ordinary answer."""


class Hollow:
    """A stand-in that can be imported, stored and compared. Any other use raises `HollowError`."""

    __slots__ = ("__name",)

    def __init__(self, name: str) -> None:
        self.__name = name

    def __repr__(self) -> str:
        return f"<hollow {self.__name}>"

    def __getattr__(self, attribute: str) -> object:
        if attribute.startswith("__"):  # trio looks for `__name__` and such on all that it exports.
            raise AttributeError(f"{self!r} has no attribute {attribute!r}")
        self._fail()

    def _fail(self, *args: object, **options: object) -> "NoReturn":
        raise HollowError(
            f"{self.__name} is a hollow stand-in in keelvm's guest, and cannot be used. To use it, "
            "take its module off the list in keelvm_build/guest/stand_ins.py"
        )

    __call__ = __instancecheck__ = __subclasscheck__ = __mro_entries__ = _fail
    __getitem__ = __iter__ = __bool__ = _fail


def module_getattr(module: str) -> "Callable[[str], Hollow]":
    """The `__getattr__` of a module in which every name is hollow."""

    def get(name: str) -> Hollow:
        if name.startswith("__"):
            raise AttributeError(name)
        return Hollow(f"{module}.{name}")

    return get
