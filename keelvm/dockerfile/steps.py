"""Running a plan's steps, but for those whose results any earlier build has left in the store.

A step may take over its VM, and then forge the result of whatever runs there afterwards. So no
build can poison another's only as long as these hold:
- A step's key covers all that could have affected its VM: the step, the keys and the layers of its
  inputs, and what it may reach.
- A VM runs only steps that each take from all the steps that it has run before.
- The host has a step's layers before the VM learns anything of the next step.
"""

import hashlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import msgspec

from keelvm_build import results
from keelvm_build.images import layers, stacking

from ..config.generated import VmOptions
from ..config.options import to_stored
from ..errors import SandboxError
from . import builder
from .builder import Filesystem
from .planning import Dockerfile, Input, Plan, Step

# Docker's name for the argument that keeps apart the cache mounts of builds. Here it is all steps.
NAMESPACE = "BUILDKIT_CACHE_MOUNT_NS"

_MAX_CACHE_LAYERS = 32  # Each use of a cache mount adds one. Past that, it begins empty again.


class Options(NamedTuple):
    machine: VmOptions
    secrets: Mapping[str, bytes] = {}
    uses_cache: bool = True
    on_output: Callable[[bytes], object] = len


class Run:
    def __init__(self, file: Dockerfile, plan: Plan, options: Options, scratch: Path) -> None:
        self._plan, self._options, self._scratch = plan, options, scratch
        self._done: list[Filesystem] = []
        self._shown = 0
        stored = to_stored(options.machine)
        self._common = [stored.get(name) for name in ("arch", "allow", "host_proxy")]
        self._common.append(file.arguments.get(NAMESPACE))
        self._owner = [bytes(path.resolve()) for path in (file.context, file.path)]

    def layers(self) -> list[str]:
        """Run what is needed, and return the image's layers from the bottom up."""
        while (number := len(self._done)) < len(steps := self._plan.steps):
            key = self._key(steps[number])
            is_reusable = self._options.uses_cache and not steps[number].volatile
            if is_reusable and (found := results.find_all("step", [key])) is not None:
                self._done.append(Filesystem(key, found))
            else:
                self._run_in_one_vm(number)
        self._show_cached(len(self._done) if self._shown else 0)
        return self._find(self._plan.result).layers if self._plan.result else []

    def _run_in_one_vm(self, first: int) -> None:
        steps, disks, end = self._plan.steps, dict[str, Filesystem](), first
        caches: dict[str, Filesystem | None] = {}
        for step in steps[first:]:
            if end > first and (Input(step=end - 1) not in step.inputs or steps[end - 1].downloads):
                break  # After a download, buildkitd would ask for it again at each later step.
            new = {name: self._cache(name) for name in step.caches if name not in caches}
            given = [i for i in step.inputs if i.image or (i.step is not None and i.step < first)]
            more = {one.name: one for one in (*map(self._find, given), *new.values()) if one}
            if len(disks | more) > builder.MAX_DISKS:
                if end > first:
                    break
                raise SandboxError(
                    f"line {step.line}: one step may take from up to {builder.MAX_DISKS} images, "
                    "stages and cache mounts"
                )
            disks, caches, end = disks | more, caches | new, end + 1
        self._show_cached(first)
        with builder.start(self._options.machine, disks.values(), self._scratch) as vm:
            for step in steps[first:end]:
                self._run(vm, step, caches)

    def _run(self, vm: builder.Builder, step: Step, caches: dict[str, Filesystem | None]) -> None:
        key, title = self._key(step), self._show_next()
        secrets = {n: value for n, value in self._options.secrets.items() if n in step.secrets}
        inputs, own = [*map(self._find, step.inputs)], {name: caches[name] for name in step.caches}
        made, changed = vm.run(step, title, key, inputs, own, secrets, self._options.on_output)
        earlier = results.find_all("step", [key]) if step.volatile else None
        if earlier and _are_alike(earlier, made.layers):  # So the steps after it need not run.
            made = Filesystem(key, earlier)
        results.keep("step", [key], made.layers)
        for name, cache in changed.items():
            results.keep("cache mount", [self._owner, self._common, name], cache.layers)
        caches.update(changed)
        self._done.append(made)

    def _key(self, step: Step) -> str:
        secrets = {name: self._options.secrets.get(name) for name in step.secrets}
        # What is in a cache mount may be from any earlier build of this file in this folder.
        owner = self._owner if step.caches else None
        return _digest([step.ops, [*map(self._find, step.inputs)], secrets, owner, self._common])

    def _find(self, given: Input) -> Filesystem:
        if given.step is not None:
            return self._done[given.step]
        if given.context:
            return Filesystem(given.context, [], is_context=True)
        found = stacking.layers_of(self._plan.images[given.image or ""])
        return Filesystem(_digest(found), found)

    def _cache(self, name: str) -> Filesystem | None:
        found = results.find_all("cache mount", [self._owner, self._common, name])
        is_usable = found and len(found) < _MAX_CACHE_LAYERS and self._options.uses_cache
        return Filesystem(_digest(found), found) if found and is_usable else None

    def _show_cached(self, end: int) -> None:
        while self._shown < end:
            self._show_next()
            self._options.on_output(b"CACHED\n")

    def _show_next(self) -> str:
        step, count = self._plan.steps[self._shown], len(self._plan.steps)
        self._shown += 1
        instruction = step.name.partition("] ")[2].partition("\n")[0][:300]
        title = f"STEP {self._shown}/{count}, line {step.line}: {instruction}"
        self._options.on_output(f"{title}\n".encode())
        return title


def _are_alike(first: list[str], second: list[str]) -> bool:
    pairs = zip(first, second, strict=False)
    return len(first) == len(second) and all(a == b or layers.are_alike(a, b) for a, b in pairs)


def _digest(value: object) -> str:
    return hashlib.sha256(msgspec.json.encode(value, order="deterministic")).hexdigest()
