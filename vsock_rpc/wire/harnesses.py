"""Messages about harness services."""

from .base import Call, Message


class ServiceInfo(Message):
    name: str
    state: str  # waiting, starting, ready, restarting, exited or failed.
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
