"""The record of each template and its builds, in KEELVM_HOME/e2b/templates/ID."""

import logging
import re
import shutil
import time
import uuid
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Literal

import anyio
from msgspec import Struct, field

from vsock_rpc.internal import in_thread

from ....errors import SandboxError
from ....home import images, owner_of, records, subfolder, without_owner
from ....home.keys import Key
from ...errors import ApiError
from .. import stored
from ..stored import Defaults

log = logging.getLogger("keelvm")

DEFAULT_TAG = "default"
SNAPSHOTS = "e2b-build-"
KEPT_BUILDS = 5  # Of each template, besides those that a tag leads to.

_NAME = re.compile(r"[a-z0-9][a-z0-9_.-]{0,127}")
_RECORD = "template.json"


class Reason(Struct):
    message: str
    step: str  # "base", "finalize" or a step's number.


class Build(Struct, kw_only=True):
    id: str
    tags: list[str]
    sizes: dict[str, int]  # The VM options `cpus`, `memory` and `disk_size`.
    created: float
    finished: float | None = None
    status: Literal["waiting", "building", "ready", "error"] = "waiting"
    reason: Reason | None = None
    defaults: Defaults = field(default_factory=Defaults)

    @property
    def image(self) -> str:
        return f"e2b/{self.id}"

    @property
    def snapshot(self) -> str:
        """The name of its snapshot, which exists only if it has a start command."""
        return SNAPSHOTS + self.id

    def end(self, reason: Reason | None) -> None:
        self.status, self.reason = "error" if reason else "ready", reason
        self.finished = time.time()


class Template(Struct, kw_only=True):
    format: int = stored.FORMAT
    id: str
    name: str
    created: float
    builds: list[Build] = []  # Oldest first.

    @property
    def folder(self) -> Path:
        return _top() / self.id

    def log_file(self, build: Build) -> Path:
        return self.folder / f"{build.id}.log"

    def tagged(self, tag: str) -> Build | None:
        """The newest build that is ready and has that tag, or that id."""
        ready = (build for build in reversed(self.builds) if build.status == "ready")
        return next((build for build in ready if tag in (build.id, *build.tags)), None)


class Catalog:
    """Loading it ends the builds that the last server left unfinished."""

    def __init__(self) -> None:
        self.templates: dict[str, Template] = {}  # By name.
        self._saving = anyio.Lock()
        for path in _top().glob(f"*/{_RECORD}"):
            try:
                template = records.load(path, Template, newest=stored.FORMAT)
            except SandboxError as error:  # One bad record must not lock the others out.
                log.warning("%s", error)
                continue
            assert template
            self.templates[template.name] = template
            for build in template.builds:
                if not build.finished:
                    build.end(Reason("The server stopped during this build: run it again", "base"))
                    drop_results(build)
                    records.save(path, template, durable=True)

    async def save(self, template: Template) -> None:
        await stored.save(template.folder / _RECORD, template, self._saving)

    def find(self, name_or_id: str) -> Template | None:
        """An id may have a key's name before it, as a name has, and is then one of that key's."""
        key, own = Key(name=owner_of(name_or_id)), without_owner(name_or_id)
        by_id = (t for t in self.templates.values() if t.id == own and key.sees(t.name))
        return self.templates.get(name_or_id.lower()) or next(by_id, None)

    def get(self, name_or_id: str) -> Template:
        if template := self.find(name_or_id):
            return template
        raise ApiError(404, f"The template {name_or_id[:200]!r} was not found")

    async def add_build(
        self, name: str, tags: list[str], sizes: dict[str, int]
    ) -> tuple[Template, Build]:
        if not (template := self.templates.get(name)):
            template = Template(id=uuid.uuid4().hex[:20], name=name, created=time.time())
            template.folder.mkdir(0o700)  # A client's files are unpacked in it.
            self.templates[name] = template
        build = Build(id=str(uuid.uuid4()), tags=tags, sizes=sizes, created=time.time())
        template.builds.append(build)
        await self.save(template)
        return template, build

    async def trim(self, template: Template) -> None:
        tags = {tag for build in template.builds for tag in build.tags}
        in_use = [template.tagged(tag) for tag in tags]
        spare = [build for build in template.builds if build.finished and build not in in_use]
        for build in spare[:-KEPT_BUILDS]:
            drop_results(build)
            template.log_file(build).unlink(missing_ok=True)
            template.builds.remove(build)
        await self.save(template)

    async def remove(self, template: Template) -> None:
        """Its sandboxes go on."""
        for build in template.builds:
            drop_results(build)
        del self.templates[template.name]
        async with self._saving:
            (template.folder / _RECORD).unlink()
            await in_thread(partial(shutil.rmtree, template.folder, ignore_errors=True))


def check_name(text: str, title: str) -> str:
    """A template's name or a tag. As at E2B, it is taken in lower case."""
    if not _NAME.fullmatch(name := text.strip().lower()):
        raise ApiError(400, f"{title} is 1 to 128 of a-z 0-9 _ . -, and not {text[:200]!r}")
    return name


def drop_results(build: Build) -> None:
    """Remove a build's image. `Builds` removes its snapshot, which is on the host."""
    with suppress(FileNotFoundError):
        images.remove(build.image)


def _top() -> Path:
    (path := subfolder("e2b") / "templates").mkdir(exist_ok=True)
    return path
