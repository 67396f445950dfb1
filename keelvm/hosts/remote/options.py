"""A start's options in the form that a server takes, with nothing left that names this machine."""

import hashlib
import os
from collections.abc import Mapping
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from keelvm_build import architectures, store
from keelvm_build.images import bases

from ...config import rulefiles, rulesets, secrets
from ...config.generated import VmOptions
from ...config.kinds import NamedFile
from ...config.options import check
from ...errors import NoSuchSandbox
from ...home import check_name, images
from ..base import Host, Start
from .calls import in_own_thread
from .protocol import Options

_BUILT_IN_KERNELS = ("debian", "tuned")


class Encoded(NamedTuple):
    options: Options
    sources: dict[str, Path]  # The files that the server needs, by their digests.


async def for_start(host: Host, request: Start) -> Encoded:
    """With our $KEELVM_IMAGE and $KEELVM_ARCH, if the sandbox is new and is given neither."""
    given = request.options
    has_source = given.get("image") or given.get("root_disk") or given.get("snapshot")
    defaults: VmOptions = {}
    if not has_source and (image := os.environ.get("KEELVM_IMAGE")):
        defaults["image"] = image
    if not (given.get("arch") or given.get("snapshot")) and os.environ.get("KEELVM_ARCH"):
        defaults["arch"] = architectures.choose().name
    if defaults and not (request.name and await _exists(host, request.name)):
        given = given | defaults
    return await in_own_thread(partial(encode, given))


def encode(given: VmOptions) -> Encoded:
    """This reads files, so it blocks."""
    plain: dict[str, Any] = check(given)
    encoded = Encoded(Options(plain=plain), {})

    def add(option: str, paths: list[Any]) -> None:
        digests = [_digest(Path(path)) for path in paths]
        encoded.sources.update(zip(digests, map(Path, paths), strict=True))
        encoded.options.files[option] = digests

    is_name = not _is_file("image", image := plain.get("image") or "")
    if image and is_name and plain.get("pull") != "always" and (digest := images.find(str(image))):
        plain["image"] = store.path(digest)
    if _is_file("image", plain.get("image") or ""):
        title = (
            image if is_name else image.name if isinstance(image, NamedFile) else Path(image).name
        )
        encoded.options.image_name = os.fsencode(title).decode(errors="replace")[:255]
    for option in ("image", "root_disk", "kernel"):
        if (value := plain.get(option)) is not None and _is_file(option, value):
            add(option, [plain.pop(option)])
    if "harnesses" in plain:
        add("harnesses", list(plain.pop("harnesses")))
    if "allow" in plain:
        encoded.options.allow = rulesets.merge(rulefiles.parse_rules(plain.pop("allow")))
    if "secrets" in plain:
        secrets.bindings(specs := plain.pop("secrets"))
        encoded.options.secrets = list(specs)
    return encoded


def secret_values(given: VmOptions, known: Mapping[str, str]) -> Mapping[str, str]:
    """The known values, and those in our environment. The server may have the rest."""
    if isinstance(known, secrets.Complete):
        return known
    names = secrets.bindings(given.get("secrets") or ())
    return {**{name: os.environ[name] for name in names if name in os.environ}, **known}


async def _exists(host: Host, name: str) -> bool:
    try:
        await host.connect(check_name(name), stopped_ok=True)
    except NoSuchSandbox:
        return False
    return True


def _is_file(option: str, value: object) -> bool:
    if option == "image":
        return not isinstance(value, str) or (os.path.isfile(value) and not bases.named(value))
    return option == "root_disk" or value not in _BUILT_IN_KERNELS


def _digest(path: Path) -> str:
    if path.parent.name == "store" and path == store.path(path.name):
        return path.name
    status = path.stat()
    return _hash(path.absolute(), (status.st_ino, status.st_size, status.st_ctime_ns))


@lru_cache(maxsize=256)
def _hash(path: Path, version: object) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
