"""Messages about harness services."""

from typing import TYPE_CHECKING, Literal

from .base import Call, Message

# Decoded as any string, so that a value from a newer guest is no protocol error.
if TYPE_CHECKING:
    ServiceState = Literal["waiting", "starting", "ready", "restarting", "exited", "failed"]
else:
    ServiceState = str


class ServiceInfo(Message):
    """The state of a harness's command, which the guest restarts when it fails."""

    name: str
    state: ServiceState
    restarts: int = 0
    job: str | None = None  # Its newest run.
    problem: str | None = None  # How a run last failed.
    last_output: bytes = b""  # The end of that run's output.


class ServiceList(Message):
    services: list[ServiceInfo]


class ListServices(Call, tag="services"):
    wait: bool = False  # Until one has failed, or each is ready or has exited.

    reply_type = ServiceList

    @property
    def waits(self) -> bool:
        return self.wait
