"""What a sandbox's connections are held to: its rules, its limits, and the log."""

import math
import shlex
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache, partial
from pathlib import Path
from urllib.parse import quote

import anyio

from ..config import only, rules, rulesets
from ..config.proxy import Proxy
from ..config.rules import Rule, Transport
from . import log
from .approvals import Approvals, EgressRequest
from .http.messages import Refusal, Request
from .log import EgressRecord
from .secrets.store import Secrets

MAX_REQUESTS = 512  # A connection that is passed on counts as one.
IDLE_TIMEOUT = 120


@dataclass
class Limits:
    """What all connections of one sandbox share."""

    sandbox: str
    log_file: Path
    proxy: Proxy | None
    secrets: Secrets = field(default_factory=Secrets)
    approvals: Approvals = field(default_factory=Approvals)
    requests: int = 0  # In progress.

    def __post_init__(self) -> None:
        self.set_rules(())

    def set_rules(self, allow: Sequence[Rule]) -> None:
        self.rules = allow
        self.find = lru_cache(1024)(partial(rulesets.find, allow))


class Flow:
    """One connection from the guest. Cancelling `scope` cuts it."""

    def __init__(self, limits: Limits, name: str | None, port: int) -> None:
        self.limits = limits
        self.name = name  # What the guest last asked for.
        self.port = port
        self.scope = anyio.CancelScope(deadline=anyio.current_time() + IDLE_TIMEOUT)
        self._admitted: tuple[str, Rule] | None = None
        self._requests = 0

    def find_rule(self) -> Rule | None:
        return self.limits.find(self.name, self.port) if self.name else None

    async def admit(self, request: Request | None = None) -> tuple[Rule, bool]:
        """The rule that the connection then depends on, and whether a user has let it pass once."""
        if not (name := self.name):
            raise Refusal(403, "the gateway goes by names, and this connection asked for none")
        if self.limits.requests > MAX_REQUESTS:
            raise Refusal(429, f"this sandbox has {MAX_REQUESTS} requests under way")

        def allowing(allow: Sequence[Rule]) -> Rule | None:
            rule = rulesets.find(allow, name, self.port)
            return rule if _covers(rule, request) else None

        once = None
        if not _covers(rule := self.find_rule(), request):
            wanted, reason = self._wanted(name, rule, request)
            question = EgressRequest(
                id=0,
                host=name,
                port=self.port,
                method=quote(request.method[:32]) if request else None,
                path=quote(_path(request), "/%!$&'()*+,:;=@") if request else None,
                rule=wanted,
            )
            granted = await self.limits.approvals.ask(question, lambda new: bool(allowing(new)))
            if not _covers(rule := self.find_rule(), request) and not (once := allowing(granted)):
                fix = f"keelvm egress allow {self.limits.sandbox} {shlex.quote(wanted)}"
                raise Refusal(403, f"{reason}. To allow it, on the host: {fix}")
        if rule:
            self._admitted = name, rule
        used = rule or once
        assert used
        return used, bool(once)

    def cut_if_rule_changed(self) -> None:
        """A rule that only gains paths cuts nothing."""
        if self._admitted:
            name, old = self._admitted
            new = self.limits.find(name, self.port)
            if not (new and new.whole == old.whole and new.covers_paths_of(old)):
                self.scope.cancel()

    def _wanted(self, name: str, rule: Rule | None, request: Request | None) -> tuple[str, str]:
        """The rule that would allow it, and why the present ones do not."""
        if not (rule and request):
            is_web = self.port in (rules.HTTP_PORT, rules.HTTPS_PORT)
            wanted = name if is_web else f"{name}:{self.port}"
            return wanted, f"{wanted} is not allowed"
        reason = f"{name} is allowed only for some methods and paths"
        try:
            path = only.read_request(request.method, request.target, request.headers).as_only()
        except ValueError as error:
            raise Refusal(403, f"{reason}, and none covers this request: {error}") from None
        if len(path) > only.MAX_PATH:
            raise Refusal(403, f"{reason}, and none covers this request")
        return rule.with_only([path]).name, f"{reason}, and not for {path}"

    @contextmanager
    def busy(self) -> Iterator[None]:
        """Count a request, and hold off the timeout for an idle connection."""
        self._requests, self.scope.deadline = self._requests + 1, math.inf
        self.limits.requests += 1
        try:
            yield
        finally:
            self.limits.requests -= 1
            self._requests -= 1
            if not self._requests:
                self.scope.deadline = anyio.current_time() + IDLE_TIMEOUT


class LogEntry:
    """A line in the log. It is written once, before the guest sees the outcome."""

    def __init__(
        self, flow: Flow, request: Request | None = None, *, passed_on: bool = False
    ) -> None:
        self._flow, self._request = flow, request
        self._began = time.time()
        self._is_passed_on = passed_on
        self._upstream: Transport | None = None
        if rule := flow.find_rule():
            self.goes_by(rule)
        self.secrets: dict[str, str] = {}  # Those that were put in. Only their names are logged.
        self.note: str | None = None
        self.written = False
        self._status: int | None = None

    def goes_by(self, rule: Rule) -> None:
        opened: Transport = "http" if rule.port == rules.HTTP_PORT else "https"
        self._upstream = rule.transport if self._is_passed_on else opened

    def note_echo(self) -> None:
        """Log a masked secret. One in a body comes after the request's line, and gets its own."""
        self.note = f"{self._flow.name} sent back what looks like a secret, which was starred out"
        if self.written:
            self.written = False
            self.write(self._status)

    def write(
        self, status: int | None, problem: str | None = None, *, allowed: bool = True
    ) -> None:
        if self.written:
            return
        self.written, self._status, request = True, status, self._request
        record = EgressRecord(
            time=round(self._began, 3),
            host=self._flow.name,
            port=self._flow.port,
            method=request.method[:32].decode(errors="replace") if request else None,
            path=_path(request) if request else None,
            allowed=allowed,
            upstream=self._upstream,
            status=status,
            seconds=round(time.time() - self._began, 3),
            secrets=[*self.secrets],
            problem=problem,
            note=self.note,
        )
        log.write(self._flow.limits.log_file, record)


def _covers(rule: Rule | None, request: Request | None) -> bool:
    if not (rule and rule.only and request):
        return bool(rule and not rule.only)
    try:
        return rule.covers(only.read_request(request.method, request.target, request.headers))
    except ValueError:
        return False


def _path(request: Request) -> str:
    return request.target.partition(b"?")[0][:1024].decode(errors="replace")
