"""Declaring a call on a sandbox once, for this machine, for a server and for its clients.

A method of `Handle` that is marked with `verb` is `POST /sandboxes/NAME/VERB`. Its arguments are
the fields of the body, of which `name` is a snapshot's, and its result is the answer. A remote
handle inherits a method that sends that request, so only a local one has to implement it.
"""

import inspect
from collections.abc import Awaitable, Callable, Mapping
from functools import cached_property, wraps
from typing import Annotated, Any, TypeVar, cast

import msgspec
from msgspec import Meta

from ..config.labels import MAX_LABELS
from ..config.rules import MAX_RULES, Rule

F = TypeVar("F", bound=Callable[..., Awaitable[Any]])

Rules = Annotated[list[Rule], Meta(max_length=MAX_RULES)]
Names = Annotated[list[str], Meta(max_length=MAX_RULES)]
Text = Annotated[str, Meta(max_length=2048)]
Values = Annotated[dict[str, str], Meta(max_length=MAX_RULES)]
Labels = Annotated[Mapping[str, str], Meta(max_length=MAX_LABELS)]
Seconds = Annotated[float, Meta(ge=0, le=10**9)]


class Verb:
    def __init__(self, method: Callable[..., object], *, reads: bool, starts: bool) -> None:
        self.method, self.word = method.__name__, method.__name__.replace("_", "-")
        self.signature = inspect.signature(method)
        self.reads = reads  # A repeat does no harm, so its answer need not be kept for one.
        self.starts = starts  # It needs room for a VM, and is answered with the handle's `run`.

    @cached_property
    def arguments(self) -> type[msgspec.Struct]:
        """A field that is left out is None if it can be, and otherwise false or empty."""
        _, *parameters = self.signature.parameters.values()
        empty = {
            bool: False,
            str: "",
            Text: "",
            int: 0,
            Seconds: 0.0,
            Rules: [],
            Names: [],
            Values: {},
            Labels: {},
        }
        fields = [(one.name, one.annotation, empty.get(one.annotation)) for one in parameters]
        return msgspec.defstruct(self.method, fields)


VERBS: dict[str, Verb] = {}


def verb(*, reads: bool = False, starts: bool = False) -> Callable[[F], F]:
    def declare(method: F) -> F:
        own = Verb(method, reads=reads, starts=starts)
        VERBS[own.word] = own

        @wraps(method)
        async def send(handle: Any, *arguments: object, **keywords: object) -> object:
            (bound := own.signature.bind(handle, *arguments, **keywords)).apply_defaults()
            return await handle.send(own, dict([*bound.arguments.items()][1:]))

        return cast(F, send)

    return declare
