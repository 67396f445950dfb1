"""Driving BuildKit in a guest, whose answers are trusted no more than any other guest's."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

import msgspec

from keelvm_build import architectures, buildkit, layered, store
from keelvm_build.docker.disk import TRUST
from keelvm_build.images import archives, bases, layers, making, stacking
from vsock_rpc import Result
from vsock_rpc.internal import run_blocking

from ..blocking import Sandbox
from ..config.generated import VmOptions
from ..errors import SandboxError
from ..hosts.base import Start
from ..hosts.local import LocalHost
from ..sandbox import AsyncSandbox
from ..start.privileged import MAX_HARNESSES
from .planning import Step
from .secrets import Masker, check_absent

MAX_SIZE = 64 << 30
MAX_DISKS = MAX_HARNESSES - 2  # The others are BuildKit's, and the kernel's modules.

_RUNTIME = "/run/runc-with-trust"
_BLOBS = "/disk/buildkit/runc-overlayfs/content/blobs/sha256"
_UNPACK = 'mkdir "$0" && tar --extract --directory "$0" --warning=no-timestamp'
_KEPT_OUTPUT = 64 << 10
_SHOWN_LINES = 20


class Filesystem(NamedTuple):
    name: str  # A digest of where it has come from.
    layers: list[str]  # Digests in the store, from the bottom up.
    is_context: bool = False  # Then it has no layers, and is a tar of that name.


@contextmanager
def start(machine: VmOptions, disks: Collection[Filesystem], scratch: Path) -> Iterator["Builder"]:
    """A throwaway VM on this machine, in which those filesystems can be inputs."""
    arch = architectures.choose(machine["arch"])
    harnesses = {one.name: stacking.make_harness(one.layers) for one in disks}
    paths = [buildkit.harness(arch), *{store.path(digest) for digest, _ in harnesses.values()}]
    image = making.base_image(bases.BUILDER, arch)
    options = machine | VmOptions(image=image, harnesses=paths, privileged=True, warm=False)

    async def boot() -> AsyncSandbox:
        return AsyncSandbox(await LocalHost().start(Start(None, options, {})))

    with Sandbox(run_blocking(boot)) as box:
        box.files.write(_RUNTIME, f"#!/bin/sh\nruntime=runc\n{TRUST.read_text()}", mode=0o755)
        script = Path(__file__).with_name("prepare.sh").read_text()
        _check(box.run(["sh", "-ec", script, buildkit.MOUNT, _RUNTIME]))
        yield Builder(box, {name: folder for name, (_, folder) in harnesses.items()}, scratch)


class Builder:
    def __init__(self, box: Sandbox, folders: Mapping[str, str], scratch: Path) -> None:
        self._box, self._folders, self._scratch = box, folders, scratch
        self._known: set[str] = set()  # The names of the filesystems that buildkitd has.
        self._blobs: dict[str, list[str]] = {}  # The store's layers, by what stands for them there.

    def run(
        self,
        step: Step,
        title: str,
        name: str,
        inputs: Sequence[Filesystem],
        caches: Mapping[str, Filesystem | None],
        secrets: Mapping[str, bytes],
        on_output: Callable[[bytes], object],
    ) -> tuple[Filesystem, dict[str, Filesystem]]:
        """Returns what it has made, under that `name`, and the cache mounts that it can change.

        The error of a step that fails has its `title` and its last lines.
        """
        new = {one.name: one for one in (*inputs, *caches.values()) if one}
        new = {key: one for key, one in new.items() if key not in self._known}
        after = {cache: f"{name}-{number}" for number, cache in enumerate(caches)}
        request = {
            "folders": {key: self._folder(one) for key, one in new.items()},
            "ops": step.ops,
            "inputs": [one.name for one in inputs],
            "output": name,
            "caches": {
                c: {"before": one and one.name, "after": after[c]} for c, one in caches.items()
            },
            "secrets": secrets,
        }
        answer = self._ask(request, title, Masker(secrets.values(), on_output))
        self._blobs |= {
            blob: one.layers for key, one in new.items() for blob in answer.get(key, ())
        }
        self._known.update(answer)
        fetch = partial(self._fetch, answer, title, secrets)
        return fetch(name), {cache: fetch(key) for cache, key in after.items() if key in answer}

    def _folder(self, one: Filesystem) -> str:
        if not one.is_context:
            return self._folders[one.name]
        with open(self._scratch / one.name, "rb") as tar:
            _check(self._box.run(["sh", "-c", _UNPACK, folder := f"/disk/{one.name}"], input=tar))
        return folder

    def _ask(self, request: object, title: str, output: Masker) -> dict[str, list[str]]:
        answer, recent = bytearray(), bytearray()

        def note(data: bytes) -> None:
            recent.extend(output.write(data))
            del recent[:-_KEPT_OUTPUT]

        def collect(data: bytes) -> None:
            answer.extend(data[: max(0, (1 << 20) - len(answer))])

        command, text = [f"{buildkit.MOUNT}/step"], msgspec.json.encode(request)
        done = self._box.run(command, input=text, on_stdout=collect, on_stderr=note, max_output=0)
        recent.extend(output.finish())
        if done.exit_code:
            lines = recent.decode(errors="replace").strip().splitlines()[-_SHOWN_LINES:]
            lines = [line[:500] for line in lines]
            if refused := sorted(
                {r.host for r in self._box.egress_log() if r.host and not r.allowed}
            ):
                lines.append(f"The build was refused {', '.join(refused[:10])}: see --allow.")
            raise SandboxError("\n  ".join([f"the build failed at {title}", *lines]))
        try:
            return msgspec.json.decode(answer, type=dict[str, list[str]])
        except (ValueError, RecursionError) as error:
            raise SandboxError(f"the builder's answer at {title} is damaged: {error}") from None

    def _fetch(
        self, answer: Mapping[str, list[str]], title: str, secrets: Mapping[str, bytes], name: str
    ) -> Filesystem:
        blobs = answer.get(name, [""])
        if len(blobs) > layered.MAX_LAYERS or not all(
            re.fullmatch("[0-9a-f]{64}", b) for b in blobs
        ):
            raise SandboxError(f"the builder's answer at {title} is damaged")
        for blob in blobs:
            if blob not in self._blobs:
                self._blobs[blob] = self._fetch_layer(blob, title, secrets)
        return Filesystem(name, [layer for blob in blobs for layer in self._blobs[blob]])

    def _fetch_layer(self, blob: str, title: str, secrets: Mapping[str, bytes]) -> list[str]:
        """Empty if it changes nothing."""
        with ExitStack() as resources:
            resources.callback((path := self._scratch / "layer").unlink)
            with open(path, "wb") as out:

                def write(data: bytes) -> None:
                    if out.tell() + out.write(data) > MAX_SIZE:
                        raise SandboxError(f"{title} writes more than {MAX_SIZE >> 30} GiB")

                _check(self._box.run(["cat", f"{_BLOBS}/{blob}"], on_stdout=write, max_output=4096))
            with open(path, "rb") as file:
                if file.read(262)[257:] != b"ustar":  # Or it could be unpacked to any size.
                    return []
            check_absent(secrets, path, title)
            archive = archives.Archive(archives.open_tar(path, f"the layer of {title}", resources))
            return [layers.add(archive, "the step's layer")]


def _check(done: Result[bytes]) -> None:
    if done.exit_code:
        raise SandboxError(f"the builder failed: {done.stderr[-2000:].decode(errors='replace')}")
