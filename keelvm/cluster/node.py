"""The actor on each node. It keeps all its state in KEELVM_HOME, so it can be restarted."""

import fcntl
import logging
import os
import subprocess
import sys
import threading
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import ray

from keelvm_build import architectures, store
from keelvm_build.host import locks
from vsock_rpc.internal import Server

from ..errors import SandboxError
from ..home import archives, folders, images, snapshots, subfolder
from ..home.folders import Folder
from ..hosts.remote.calls import Caller
from ..hosts.remote.protocol import THROWAWAY
from . import claims, groups, server

log = logging.getLogger("keelvm")

_TICK = 2.0
_START_TIMEOUT = 60
_MAX_PREPARING = 3600  # Seconds from a reservation to the start, for files to arrive.
_TICKS_PER_SEARCH = 15
_SCRATCH = ".scratch-"


class Wanted(NamedTuple):
    """What a start would like a node to have."""

    sandbox: str | None = None
    snapshot: str | None = None
    image_name: str | None = None
    digests: tuple[str, ...] = ()


class Holding(NamedTuple):
    """What a node has of the things that a start wants."""

    sandbox: tuple[int, int] | None  # Its CPUs and its memory.
    snapshot: tuple[float, int, int, str] | None  # Its time, CPUs, memory and architecture.
    image_digest: str | None
    digests: frozenset[str]
    home: str  # As in a claim on a name.


def _gives_way(folder: Folder) -> bool:
    """A throwaway whose owner has gone holds no resources while it waits to be deleted."""
    return bool(THROWAWAY.fullmatch(folder.name)) and folder.has_lapsed()


class Node:
    def __init__(self) -> None:
        self._address: str = ray.util.get_node_ip_address()
        self._id: str = ray.get_runtime_context().get_node_id()
        self._folder = subfolder("node")
        # A file for each placement group, with its sandbox's names. Its time is when the group may
        # be removed if that sandbox does not run.
        self._reserved = self._folder / "groups"
        self._reserved.mkdir(exist_ok=True)
        with suppress(FileExistsError):
            (self._folder / "id").symlink_to(os.urandom(8).hex())
        self._home = os.readlink(self._folder / "id")
        self._fetching: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)
        self._lock = threading.Lock()
        threading.Thread(target=self._keep_up, daemon=True).start()

    def server(self) -> Server:
        deadline = time.monotonic() + _START_TIMEOUT
        while time.monotonic() < deadline:
            if found := server.known(self._address):
                with suppress(SandboxError):
                    Caller(found).call("GET", "/health")
                    return found
            time.sleep(0.1)
        said = (self._folder / "log").read_text(errors="replace")[-2000:]
        raise SandboxError(f"keelvm's server did not start on {self._address}: {said}")

    def arch(self) -> str:
        """The architecture of this node's sandboxes, unless a start names one."""
        return architectures.choose().name

    def holding(self, wanted: Wanted) -> Holding:
        config = wanted.sandbox and Folder.named(wanted.sandbox).config()
        snapshot = None
        if wanted.snapshot and (path := snapshots.path_of(wanted.snapshot)).exists():
            saved = snapshots.read(path)
            snapshot = saved.created, saved.config.cpus, saved.config.memory, saved.config.arch
        image = images.find(wanted.image_name) if wanted.image_name else None
        return Holding(
            (config.cpus, config.memory) if config else None,
            snapshot,
            image,
            frozenset(digest for digest in wanted.digests if store.has(digest)),
            self._home,
        )

    def claim(self, sandbox: str, group: str, after: claims.Claim | None) -> bool:
        """As `claims.take`, for this node."""
        return claims.take(sandbox, claims.Claim(self._home, self._address, group), after=after)

    def has_reserved(self, sandbox: str) -> bool:
        """If so, that holds until it has woken. Ray itself ends the group of a dead driver."""
        with self._lock:
            live = [path for path in self._groups_of(sandbox) if groups.exists(path.name)]
            for path in live:
                os.utime(path, (0, time.time() + _MAX_PREPARING))
            return bool(live)

    def reserve(self, group: str, sandbox: str) -> None:
        """Have that placement group removed once that sandbox has started, and then ended."""
        with self._lock:
            (path := self._reserved / group).write_text(sandbox)
            os.utime(path, (0, time.time() + _MAX_PREPARING))

    def note_start(self, group: str) -> None:
        """Record that a sandbox has started, which frees any group of its earlier run."""
        with self._lock, suppress(FileNotFoundError):
            os.utime(own := self._reserved / group, (0, 0))
            for path in self._groups_of(own.read_text().split()[0]):
                if path != own and not path.stat().st_mtime:
                    self._release(path)

    def alias(self, sandbox: str, name: str) -> None:
        """Record that a running sandbox is about to get another name."""
        with self._lock:
            for path in self._groups_of(sandbox):
                path.write_text(f"{sandbox} {name}")
                os.utime(path, (0, 0))

    def fetch_snapshot(self, name: str, created: float, peer: Server) -> None:
        """An older one of that name is replaced."""
        with self._fetching[name], locks.held_folder(self._folder, _SCRATCH) as scratch:
            path = snapshots.path_of(name)
            if path.exists() and snapshots.read(path).created >= created:
                return
            Caller(peer).call(
                "GET", f"/snapshots/{name}/archive?without=stored", into=scratch / "archive"
            )
            with store.using():
                for digest in archives.contents_of(scratch / "archive").left_out.values():
                    self.fetch_file(digest, peer)
                archives.add(scratch / "archive", name, trust=True, replace=True)

    def fetch_file(self, digest: str, peer: Server) -> None:
        """Fetch a file of the store from a peer, with those of its layers that this node lacks."""
        with store.using():
            self._fetch_one(digest, peer)
            for layer in store.layers(digest):
                self._fetch_one(layer, peer)
            store.use(digest, ahead=_MAX_PREPARING)

    def _fetch_one(self, digest: str, peer: Server) -> None:
        with self._fetching[digest], store.draft() as file:
            if store.use(digest) or store.path(digest).exists():
                return
            Caller(peer).call("GET", f"/files/{digest}", into=file)
            if store.digest_of(file) != digest:
                raise SandboxError(f"the file {digest} from {peer} is damaged")
            store.adopt(file, digest)

    def _keep_up(self) -> None:
        process, strays, has_claimed = None, set[str](), False
        for tick in range(sys.maxsize):
            try:
                server.heartbeat_file().touch()
                if not (process and process.poll() is None) and not self._is_served():
                    process = self._start_server()
                self._release_ended()
                if not has_claimed:
                    self._claim_own()
                    has_claimed = True
                if not tick % _TICKS_PER_SEARCH:
                    strays = self._release_strays(strays)
            except Exception:  # The next round may do better.
                log.exception("the upkeep of this node has failed")
            time.sleep(_TICK)

    def _claim_own(self) -> None:
        """Ray's store is empty after a restart of the whole cluster."""
        for folder in folders.every():
            if not (folder.is_throwaway or THROWAWAY.fullmatch(folder.name)):
                self.claim(folder.name, os.urandom(18).hex(), None)

    def _is_served(self) -> bool:
        with open(self._folder / "lock", "a") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
        return False

    def _start_server(self) -> "subprocess.Popen[bytes]":
        """As a shell's child, since Ray ends a worker's own children."""
        command = [sys.executable, "-P", "-m", server.__name__, self._address]
        with open(self._folder / "log", "ab") as file:
            return subprocess.Popen(
                ["sh", "-c", '"$@" & wait', "sh", *command],
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                start_new_session=True,
            )

    def _release_ended(self) -> None:
        for path in self._reserved.iterdir():
            with self._lock, suppress(FileNotFoundError):
                own = map(Folder.named, path.read_text().split())
                if any(f.in_use() or (f.paused.exists() and not _gives_way(f)) for f in own):
                    if path.stat().st_mtime:  # In case its client never calls `note_start`.
                        os.utime(path, (0, 0))
                elif time.time() > path.stat().st_mtime or not groups.exists(path.name):
                    self._release(path)

    def _groups_of(self, sandbox: str) -> list[Path]:
        return [path for path in self._reserved.iterdir() if sandbox in path.read_text().split()]

    def _release(self, path: Path) -> None:
        groups.remove(path.name)
        path.unlink()

    def _release_strays(self, before: set[str]) -> set[str]:
        """Ray moves a lost node's groups to other nodes, though their sandboxes are gone."""
        now = {group for group in groups.on_node(self._id) if not (self._reserved / group).exists()}
        for group in now & before:
            groups.remove(group)
        return now - before
