"""One call, carried over as many connections as it takes."""

import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Generic, Protocol, TypeVar

import anyio
from msgspec import structs

from ...wire import frames
from ...wire.base import Change
from ...wire.errors import Failure, GuestLost, GuestRebooted, ProtocolError, from_failure
from ...wire.frames import Frame, Kind
from ...wire.jobs import Start
from .connection import Connection, Cut, NobodyThere
from .pool import Lane

if TYPE_CHECKING:
    from .link import Link

R_co = TypeVar("R_co", covariant=True)

# Given the seconds since the first attempt, the frames that start or resume the call.
Request = Callable[[float], Sequence[bytes | memoryview]]

_GONE_AFTER = 2.0  # Of patience, when not even the VMM's socket answers.
_MAX_DELAY = 0.25
STALL = 90  # In patiences: how long a guest that answers pings may keep one call waiting.


class TypedCall(Protocol[R_co]):
    """A wire `Call`, seen so that a type checker learns the type of its reply."""

    @property
    def reply_type(self) -> type[R_co]: ...
    @property
    def waits(self) -> bool: ...
    @property
    def streams(self) -> bool: ...


def plain(call: TypedCall[object]) -> Request:
    """The request of a call that is simply sent again."""

    def request(age: float) -> list[bytes]:
        aged = structs.replace(call, age=age) if isinstance(call, Change) else call
        return [frames.encode(Kind.CALL, aged)]

    return request


class Exchange(Generic[R_co]):
    """One call and its answer. `request` and `lane` replace those that follow from `call`."""

    def __init__(
        self,
        link: "Link",
        call: TypedCall[R_co],
        boot: str | None = None,
        *,
        request: Request | None = None,
        lane: Lane | None = None,
    ) -> None:
        self._reply_type = call.reply_type
        self._waits = call.waits
        self._starts = isinstance(call, Start)
        self._limit = None if call.waits else STALL * link.patience
        self._link = link
        self._lane = lane or link.lane_for(call)
        self._request = request or plain(call)
        self._connection: Connection | None = None
        self._first_sent: float | None = None
        self.boot = boot

    @property
    def sent(self) -> bool:
        return self._first_sent is not None

    @property
    def mid_frame(self) -> bool:
        return bool(self._connection and self._connection.mid_frame)

    async def result(self) -> R_co:
        """For a call that has a single frame for an answer."""
        try:
            kind, body = (await self.receive())[0]
        finally:
            self.close()
        if kind is not Kind.REPLY:
            raise ProtocolError(f"{kind.name} frame in place of a reply")
        return frames.decode(body, self._reply_type)

    async def receive(self, prompt: bytes = b"", most: int = 1024) -> list[Frame]:
        """The next frames, of which only the last can be the REPLY. An ERROR is raised.

        The caller must account for all of them before it calls again, because a resumed
        request is made from its state. `prompt` is sent first, on a connection that lives.
        """
        losses = self._link.losses
        with self._link.pending():
            # Twice, since our own process may have been stopped for all of the first.
            for limit in (self._limit, self._link.patience):
                with anyio.move_on_after(limit):
                    return await self._persist(prompt, most, losses)
        self.close()
        raise GuestLost(f"{self._link.address} has kept a call waiting for {self._limit:g} s")

    @property
    def connection(self) -> Connection:
        assert self._connection
        return self._connection

    def close(self, *, reusable: bool = False) -> None:
        if self._connection:
            self._finalizer.detach()
            self._lane.give_back(self._connection, reusable=reusable)
            self._connection = None

    async def _persist(self, prompt: bytes, most: int, losses: int) -> list[Frame]:
        waited, delay = 0.0, 0.005
        while True:
            began = anyio.current_time()
            try:
                return await self._attempt(prompt, most, losses)
            except Cut as cut:
                self.close()
                if anyio.current_time() - began > 1:  # It had worked, so this is a new fault.
                    waited, delay = 0.0, 0.005
                self._give_up_if_lost(cut, losses, waited)
            await anyio.sleep(delay)
            waited, delay = waited + delay, min(delay * 2, _MAX_DELAY)

    async def _attempt(self, prompt: bytes, most: int, losses: int) -> list[Frame]:
        try:
            if not self._connection:
                await self._start(losses)
            elif prompt:
                await self._connection.send(prompt)
        except BaseException:
            self.close()  # A frame may be half sent.
            raise
        try:
            return await self._collect(self.connection, most)
        except ProtocolError:
            self.close()
            raise

    async def _start(self, losses: int) -> None:
        connection = self._connection = await self._lane.take()
        self._finalizer = weakref.finalize(self, connection.abandon)
        if self._link.losses != losses:  # It was lost while we stood in the queue.
            raise Cut
        if not connection.greeted:
            with anyio.move_on_after(self._link.patience) as silence:
                await connection.open()
            if silence.cancelled_caught:  # This one may be lost while pings get through.
                raise Cut("it did not greet")
        if self.boot not in (None, connection.hello.boot):
            raise GuestRebooted(f"the guest at {self._link.address} has rebooted")
        self.boot = connection.hello.boot
        connection.can_yield = self._waits and not self._starts
        now = anyio.current_time()
        parts = self._request(0.0 if self._first_sent is None else now - self._first_sent)
        self._first_sent = now if self._first_sent is None else self._first_sent
        await connection.send(*parts)

    async def _collect(self, connection: Connection, most: int) -> list[Frame]:
        batch = [await connection.receive()]
        connection.can_yield, self._starts = True, False
        while batch[-1][0] not in (Kind.REPLY, Kind.ERROR):
            if len(batch) == most or not (frame := connection.receive_nowait()):
                return batch
            batch.append(frame)
        kind, body = batch[-1]
        if kind is Kind.ERROR and len(batch) > 1:
            connection.unread(batch.pop())  # What came before the error is delivered first.
            return batch
        failure = frames.decode(body, Failure) if kind is Kind.ERROR else None
        self.close(reusable=True)
        if failure:
            raise from_failure(failure)
        return batch

    def _give_up_if_lost(self, cut: Cut, losses: int, waited: float) -> None:
        link = self._link
        if link.closed:
            raise GuestLost("the client was closed during the call") from None
        if link.losses != losses:
            raise GuestLost(f"{link.address} has not answered for {link.patience:g} s") from None
        if waited > (
            min(_GONE_AFTER, link.patience) if type(cut) is NobodyThere else link.patience
        ):
            raise GuestLost(f"cannot reach the guest at {link.address}: {cut}") from None
