"""Putting what the rules refuse to a user, while one is asking."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from itertools import count
from typing import NamedTuple

import msgspec

from vsock_rpc.internal import Background

from ..config import rules, rulesets
from ..config.rules import Rule
from .inbox import Inbox

WAIT = 60
_GRACE = 10
_MAX_NOTICES = 16


class EgressRequest(msgspec.Struct, kw_only=True, frozen=True):
    """What no rule allows, for the function given to `Sandbox.ask`. Its text is printable ASCII."""

    id: int
    host: str
    port: int
    method: str | None = None  # None for a connection that would be passed on unopened.
    path: str | None = None  # Percent-encoded, and without its query.
    rule: str  # The one that "always" adds.
    is_waiting: bool = True  # If not, the guest itself has refused it, and "once" is too late.


class _Question(NamedTuple):
    request: EgressRequest
    is_allowed: Callable[[Sequence[Rule]], bool]


class Approvals:
    def __init__(self) -> None:
        self._inbox = Inbox[_Question, list[Rule]](_GRACE)
        self._ids = count(time.time_ns() // 1000)  # So a late answer meets no later supervisor's.
        self._denied: set[str] = set()  # Rules that are not asked for again.
        self._notices: set[str] = set()

    async def ask(
        self, request: EgressRequest, is_allowed: Callable[[Sequence[Rule]], bool]
    ) -> list[Rule]:
        """Wait for an answer, or a rule that allows it. Returns the rules for just this once."""
        if not self._inbox.is_attended or request.rule in self._denied:
            return []
        numbered = msgspec.structs.replace(request, id=next(self._ids))
        return await self._inbox.ask(_Question(numbered, is_allowed), WAIT) or []

    def tell(self, name: str | None, port: int | None) -> None:
        """Report a connection that the guest has refused, since nothing listens on that port."""
        host = rules.as_name(name)
        if not (host and port and self._inbox.is_attended) or len(self._notices) >= _MAX_NOTICES:
            return
        if (rule := f"{host}:{port}") not in self._notices:
            self._notices.add(rule)
            request = EgressRequest(id=0, host=host, port=port, rule=rule, is_waiting=False)
            Background(partial(self._tell, request))

    async def poll(self, asker: str, wait: float) -> EgressRequest | None:
        if not self._inbox.is_attended:
            self._denied.clear()
        return question.request if (question := await self._inbox.poll(asker, wait)) else None

    def leave(self, asker: str) -> None:
        self._inbox.leave(asker)

    def allow_once(self, number: int, allow: list[Rule]) -> None:
        self._inbox.answer(lambda question: question.request.id == number, allow)

    def deny(self, rule: str) -> None:
        """Every request that wants this rule, for as long as someone is asking."""
        if len(self._denied) >= 100 * rules.MAX_RULES:
            self._denied.clear()
        self._denied.add(rule)
        self._inbox.answer(lambda question: question.request.rule == rule, None)

    def release(self, allow: Sequence[Rule]) -> None:
        """Let those go on that the rules now allow."""
        self._inbox.answer(lambda question: question.is_allowed(allow), None)

    async def _tell(self, request: EgressRequest) -> None:
        await self.ask(
            request, lambda allow: bool(rulesets.find(allow, request.host, request.port))
        )
        self._notices.remove(request.rule)
