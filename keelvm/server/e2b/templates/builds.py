"""Running builds in the background, and finding the build that a create names."""

import logging
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, nullcontext
from functools import partial

import anyio
from anyio.abc import TaskGroup

from keelvm_build import architectures, interpreter
from keelvm_build.host.tools import BuildError
from keelvm_build.images import bases, references
from vsock_rpc import GuestError

from ....errors import NotOffered, SandboxError
from ....home import images, keys, owner_of, without_owner
from ....home.keys import Key
from ...errors import ApiError
from .. import starting
from ..starting import BASE, Starter
from ..stored import Defaults, StartCommand
from . import catalog, imaging, logs, uploads
from .catalog import DEFAULT_TAG, Build, Catalog, Reason, Template
from .recipe import Dockerfile, Recipe

log = logging.getLogger("keelvm")

INTERPRETER = "code-interpreter-v1"
MAX_AT_ONCE = 2
MAX_WAITING = 3600  # Seconds, for a client to send its files and start the build.

_E2B_BASES = ("e2bdev/base", "e2bdev/base:latest")
_INTERPRETER_START = StartCommand(command=f"sudo {interpreter.START}", ready=interpreter.READY)


class Builds:
    def __init__(self, templates: Catalog, starter: Starter, group: TaskGroup) -> None:
        self.catalog = templates
        self._starter = starter
        self._group = group
        self._arch = architectures.choose(starter.options.get("arch"))
        self._interpreter_tag = self._arch.entry(interpreter.version())
        self._at_once = anyio.Semaphore(MAX_AT_ONCE)
        self._turns: defaultdict[str, anyio.Lock] = defaultdict(anyio.Lock)  # By template.
        self._running: dict[str, tuple[anyio.CancelScope, anyio.Event]] = {}  # By build.

    def offers(self, name: str) -> bool:
        """Whether there is such a template that no client has built."""
        return self._starter.offers(own := without_owner(name)) or own == INTERPRETER

    def is_taken(self, name: str) -> bool:
        return (
            self.offers(name) or name.startswith(catalog.SNAPSHOTS) or bool(self.catalog.find(name))
        )

    def has_to_build(self, name: str) -> bool:
        """Whether it is the code interpreter, and this keelvm's version of that is not there."""
        if name != INTERPRETER:
            return False
        built = (template := self.catalog.find(name)) and template.tagged(self._interpreter_tag)
        return not (built and images.find(built.image))

    async def request(
        self, name: str, tags: list[str], sizes: dict[str, int]
    ) -> tuple[Template, Build]:
        """A new build, which waits for its files and its `start`."""
        if self.offers(name) or await self._starter.host.has_snapshot(name):
            raise ApiError(400, f"The name {name!r} is taken, by a snapshot or by the server")
        for other in template.builds if (template := self.catalog.find(name)) else ():
            if other.status == "building" and (shared := {*other.tags} & {*tags}):
                raise ApiError(409, f"{name}:{min(shared)} is being built already, as {other.id}")
        template, build = await self.catalog.add_build(name, tags, self._starter.sizes | sizes)
        self._group.start_soon(self._give_up_later, template, build)
        return template, build

    async def start(self, template: Template, build: Build, recipe: Recipe) -> None:
        if build.status != "waiting":
            raise ApiError(400, f"The build {build.id} has been started already")
        try:
            self._check(template, build, recipe)
        except (ApiError, NotOffered) as error:
            await self._end(template, build, Reason(str(error), "base"))
            raise
        self._launch(template, build, partial(self._make_image, template, build, recipe))

    async def ready(self, reference: str) -> Build:
        """The build that NAME, NAME:TAG or NAME:BUILD stands for."""
        name, _, tag = reference.partition(":")
        if self.has_to_build(name):
            async with self._turns[INTERPRETER]:
                if self.has_to_build(name):
                    await self._build_interpreter()
        if not (template := self.catalog.find(name)):
            known = ", ".join([BASE, *self._starter.images, INTERPRETER, bases.DESKTOP.name])
            raise ApiError(
                404,
                f"The template {name[:200]!r} was not found: "
                f"it is no build or snapshot, nor one of: {known}",
            )
        tag = tag.lower() or DEFAULT_TAG
        if (name, tag) == (INTERPRETER, DEFAULT_TAG):  # The newest may be another architecture's.
            tag = self._interpreter_tag
        if not (build := template.tagged(tag)):
            # In E2B's words, which Harbor matches on.
            raise ApiError(404, f"tag '{tag[:200]}' does not exist for template '{template.name}'")
        if not images.find(build.image):
            raise ApiError(404, f"The image of {reference} does not exist any more: build it again")
        return build

    async def remove(self, name: str) -> bool:
        """Returns whether there was such a template."""
        while template := self.catalog.find(name):
            running = [self._running[b.id] for b in template.builds if b.id in self._running]
            if not running:
                await self.catalog.remove(template)
                await self.drop_unused_snapshots()
                return True
            for scope, ended in running:
                scope.cancel()
                await ended.wait()
        return False

    async def drop_unused_snapshots(self) -> None:
        """Remove the snapshots of builds that have failed, or that the catalog has let go."""
        try:
            for info in await self._starter.host.list_snapshots():
                builds = (b for t in self.catalog.templates.values() for b in t.builds)
                used = (build.snapshot for build in builds if build.status != "error")
                if info.name.startswith(catalog.SNAPSHOTS) and info.name not in used:
                    await self._starter.host.remove_snapshot(info.name)
        except (SandboxError, OSError) as error:
            log.warning("a template's old snapshot stays: %s", error)

    def _check(self, template: Template, build: Build, recipe: Recipe) -> None:
        if bool(recipe.from_image) == bool(recipe.from_template):
            raise ApiError(400, "A build takes one of fromImage and fromTemplate")
        imaging.check_credentials(recipe)
        if recipe.from_image and recipe.from_image not in _E2B_BASES:
            self._starter.service.image(recipe.from_image)
        Dockerfile(recipe, recipe.from_image or BASE, None, build.id)
        for number, step in enumerate(recipe.steps, 1):
            if step.files_hash and not uploads.path_of(template, step.files_hash).exists():
                raise ApiError(400, f"Step {number}: its files have not been uploaded")

    async def _give_up_later(self, template: Template, build: Build) -> None:
        await anyio.sleep(MAX_WAITING)
        if build.status == "waiting" and self.catalog.find(template.id):
            await self._end(template, build, Reason("Its client never started it", "base"))

    def _launch(
        self, template: Template, build: Build, make_image: Callable[[], Awaitable[Reason | None]]
    ) -> None:
        build.status = "building"
        scope, ended = self._running[build.id] = anyio.CancelScope(), anyio.Event()

        async def run() -> None:
            reason: Reason | None = Reason("The build was cancelled", "base")
            try:
                with scope:
                    await self.catalog.save(template)
                    reason = await make_image() or await self._finalize(template, build)
            except Exception as error:  # It must not take the server along.
                reason = Reason(
                    error.message if isinstance(error, ApiError) else str(error), "base"
                )
            finally:
                try:
                    await self._end(template, build, reason)
                finally:
                    del self._running[build.id]
                    ended.set()
            await self.drop_unused_snapshots()

        self._group.start_soon(run)

    async def _end(self, template: Template, build: Build, reason: Reason | None) -> None:
        build.end(reason)
        try:
            if reason:
                catalog.drop_results(build)
                logs.write(template.log_file(build), reason.message.partition("\n")[0], "error")
            await self.catalog.trim(template)
        except OSError as error:
            log.warning("the end of the build %s is not on record: %s", build.id, error)

    async def _make_image(self, template: Template, build: Build, recipe: Recipe) -> Reason | None:
        note = partial(logs.write, template.log_file(build))
        base, inherited = await self._base(recipe, Key(name=owner_of(template.name)))
        dockerfile = Dockerfile(recipe, base, inherited, build.id)
        build.defaults = dockerfile.defaults
        progress = imaging.Progress(recipe, dockerfile.steps, note)
        note(f"[base] FROM {recipe.from_image or recipe.from_template}")
        try:
            if len(dockerfile.steps) == 1:
                await _in_own_thread(
                    partial(imaging.name_same_image, build.image, base, self._arch)
                )
                return None
            async with self._turns[template.id], self._at_once:
                options, registries = self._starter.options, self._starter.service.offer.registries
                registries = [
                    *registries,
                    *map(references.full_name, self._starter.images.values()),
                ]
                await imaging.run_builder(
                    template, build, recipe, dockerfile, options, registries, progress
                )
        except (SandboxError, BuildError) as error:
            return Reason(
                f"The build failed at {progress.title}:\n{error}", str(progress.step or "base")
            )
        return None

    async def _base(self, recipe: Recipe, key: Key) -> tuple[str, Defaults | None]:
        if recipe.from_image in _E2B_BASES or recipe.from_template == BASE:
            return bases.DEFAULT.name, Defaults()
        if recipe.from_image:
            base = self._starter.service.image(recipe.from_image).removeprefix("docker://")
            return base, Defaults() if base in bases.BY_NAME else None
        name = recipe.from_template or ""
        parent = await self.ready(name if name == INTERPRETER else key.stored(name))
        return parent.image, parent.defaults

    async def _finalize(self, template: Template, build: Build) -> Reason | None:
        """Boot it once, so that the first create is as quick as the others."""
        note, start = partial(logs.write, template.log_file(build)), build.defaults.start
        note(f"[finalize] {start.command or start.ready if start else 'Starting a sandbox'}")
        try:
            options = self._starter.for_image(build.image) | build.sizes
            async with (
                self._room_for(template, build),
                await self._starter.start(None, options) as box,
            ):
                await starting.run_start_command(box, build.defaults)
                if start and not options.get("mounts"):
                    await box.snapshot(build.snapshot)
        except (SandboxError, GuestError, OSError) as error:
            return Reason(f"The build failed when its sandbox started: {error}", "finalize")
        note(f"Built in {time.time() - build.created:.0f} s")
        return None

    def _room_for(self, template: Template, build: Build) -> AbstractAsyncContextManager[None]:
        """A key's build counts as one of its sandboxes."""
        if not (key := keys.named(owner_of(template.name))):
            return nullcontext()
        return self._starter.service.room_for(key, key.stored(build.id), build.sizes)

    async def _build_interpreter(self) -> None:
        """The build goes on if our caller gives up."""
        template = self.catalog.find(INTERPRETER)
        if not (template and (build := template.builds[-1]).id in self._running):
            log.warning("building the template %s, once", INTERPRETER)
            template, build = await self.catalog.add_build(
                INTERPRETER, [DEFAULT_TAG, self._interpreter_tag], self._starter.sizes
            )
            build.defaults = Defaults(start=_INTERPRETER_START)
            work = partial(imaging.name_image, build.image, partial(interpreter.image, self._arch))
            self._launch(template, build, partial(_in_own_thread, work))
        await self._running[build.id][1].wait()
        if build.reason:
            raise ApiError(500, f"{INTERPRETER} could not be built: {build.reason.message}")


async def _in_own_thread(work: Callable[[], None]) -> None:
    """Do work that may take minutes. A server that stops does not wait for it."""
    await anyio.to_thread.run_sync(work, abandon_on_cancel=True, limiter=anyio.CapacityLimiter(1))
