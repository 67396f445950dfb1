"""What `keelvm` needs of this package beyond `__all__`. None of it is public."""

import os
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from .client.blocking.portal import run_blocking, run_on_loop
from .client.files import transfers
from .client.guest import AsyncGuest
from .client.jobs.commands import encode_env
from .client.jobs.results import seal_hint
from .client.shell.scripts import RUN_SCRIPT
from .client.tasks import Background, Opening, helper_tasks, in_thread, uninterrupted
from .client.transport.address import Address, Server
from .client.transport.dialling import dial, new_socket
from .client.transport.sockets import Disconnected, NotListening, Socket
from .client.trust.stores import VARIABLES, Stores
from .client.tunnels import forwards
from .client.tunnels.forwards import relay
from .client.tunnels.tunnel import AsyncTunnel
from .wire import jobs, system, tunnels
from .wire.errors import GuestError, Unsupported
from .wire.text import printable, printable_lines
from .wire.tunnels import matches
from .wire.units import format_size, parse_duration, parse_size

if TYPE_CHECKING:
    import ssl

__all__ = [
    "RUN_SCRIPT",
    "Address",
    "AsyncTunnel",
    "Background",
    "Disconnected",
    "NotListening",
    "Opening",
    "Server",
    "Socket",
    "accept_egress",
    "changes",
    "dial",
    "disconnect",
    "encode_env",
    "export",
    "format_size",
    "freeze_jobs",
    "helper_tasks",
    "in_thread",
    "job_records",
    "keep_jobs",
    "listen_again",
    "matches",
    "new_socket",
    "outlast_boots",
    "parse_duration",
    "parse_size",
    "printable",
    "printable_lines",
    "refusals",
    "relay",
    "run_blocking",
    "run_on_loop",
    "seal_hint",
    "set_egress",
    "set_user",
    "sync",
    "tls_context",
    "tolerate_silence",
    "uninterrupted",
    "verify_connections",
    "wait_until_idle",
    "wake_with",
    "without_pings",
]


def tls_context(server: Server) -> "ssl.SSLContext":
    from .client.transport import upgrade  # Here, since `ssl` takes long to import.

    return upgrade.tls_context(server.ca)


def without_pings(address: str) -> AsyncGuest:
    """A client for the VMM's parent process, which needs no ping to learn that the VM ended."""
    guest = AsyncGuest(address)
    guest._link.pinging = False
    return guest


def tolerate_silence(guest: AsyncGuest, is_frozen: Callable[[], bool]) -> None:
    """While `is_frozen` returns True, the guest's silence does not count as its loss."""
    guest._link.is_frozen = is_frozen


def verify_connections(guest: AsyncGuest, verify: Callable[[], None]) -> None:
    """Call `verify` after each attempt to connect. What it raises fails the call, unsent."""
    guest._link.verify = verify


def wake_with(
    guest: AsyncGuest, wake: Callable[[], Awaitable[bool]], absence: Callable[[], str | None]
) -> None:
    """Await `wake` each time that a user's call finds nothing listening at the address.

    If it returns True, the call's wait starts again. What it raises fails the call. Several calls
    may await it at once, and the guest does not count as lost meanwhile. If it stays away, the
    error has what `absence` returns.
    """
    guest._link.waker, guest._link.absence = wake, absence


def outlast_boots(guest: AsyncGuest) -> None:
    """Open the guest ports that lead to the host again in each later boot."""
    guest._link.outlasts_boots = True


async def listen_again(guest: AsyncGuest) -> None:
    """Return once a guest that has just been replaced has those ports."""
    for listen in list(guest._link.listeners):
        with suppress(OSError, GuestError):  # The forward itself logs why.
            await listen()


async def disconnect(guest: AsyncGuest) -> None:
    """Close the client without telling the guest, which has stopped."""
    await guest._link.close(leave=False)


async def keep_jobs(guest: AsyncGuest) -> None:
    """Tell a resumed guest that the owner of this client's foreground jobs is still there."""
    await guest._link.call(system.Ping(guest._link.owner))


async def sync(guest: AsyncGuest, untouched: int, preload: Sequence[str] = ()) -> None:
    """Have the guest write all that it has buffered to its disk, and shrink for a save.

    `untouched` is how many bytes of its RAM take no room on the host. `preload` are the starts
    of the paths of files that are to be in its page cache afterwards.
    """
    await guest._link.call(system.Sync(max(0, untouched), [path.encode() for path in preload]))


async def freeze_jobs(guest: AsyncGuest) -> None:
    """Until the next `configure`. A guest that has run since before it had this call goes on."""
    with suppress(Unsupported):
        await guest._link.call(system.Freeze())


async def wait_until_idle(guest: AsyncGuest, seconds: float) -> None:
    """Return once the guest has not been in use for `seconds`."""
    await guest._link.call(system.Idle(seconds))


async def set_user(guest: AsyncGuest, user: str | None) -> None:
    """Set whom the calls that name no user act as. None is the image's user."""
    await guest._link.call(system.SetUser(user))


async def job_records(guest: AsyncGuest, offset: int, *, wait: bool) -> jobs.Recorded:
    """The starts and ends of jobs, after the first `offset` of them."""
    return await guest._link.call(jobs.GetRecords(offset, wait))


async def changes(guest: AsyncGuest) -> list[bytes]:
    """For each path that differs from the image's, A, C or D and then the path."""
    return await transfers.changes(guest._link)


async def export(guest: AsyncGuest, path: os.PathLike[str]) -> None:
    """Write the guest's whole root to `path`, as a tar."""
    await transfers.export(guest._link, path)


async def set_egress(
    guest: AsyncGuest, names: list[str], ports: list[int], env: Mapping[bytes, bytes], ca: bytes
) -> None:
    """Have the guest trust `ca`, and route its connections to `ports` of `names` to the host.

    An older guest routes only port 443.
    """
    if "egress" in guest._link.capabilities:
        await Stores(guest.files).install(ca)
    await guest._link.call(tunnels.Egress(names, dict(env), ca, ports, VARIABLES))


async def accept_egress(guest: AsyncGuest) -> tuple[AsyncTunnel, str | None, int] | None:
    """The guest's next connection to the gateway, with the name and port that it claims for it.

    None if `set_egress` has not been called.
    """
    tunnel = await forwards.accept(guest._link, tunnels.Accept(tunnels.EGRESS))
    return (tunnel, tunnel._dialled.name, tunnel._dialled.port) if tunnel else None


async def refusals(guest: AsyncGuest, offset: int, *, wait: bool) -> tunnels.Refused:
    """The names and ports that the guest has refused, after the first `offset` of them."""
    return await guest._link.call(tunnels.Refusals(offset, wait))
