"""Getting the images that a Dockerfile or a compose file names."""

from collections.abc import Sequence
from typing import NamedTuple

from keelvm_build import store
from keelvm_build.architectures import Arch
from keelvm_build.images import bases, making, pulling, references, tags

from ..errors import SandboxError
from ..start.resolve import named_image


class Bases(NamedTuple):
    arch: Arch
    pull: tags.Pull | None = None
    registries: Sequence[str] = ()  # Only these get the user's credentials.

    def get(self, name: str) -> str:
        """A base's digest in the store.

        Its name is a stranger's, so it is never taken for a file.
        """
        if not references.is_reference(reference := f"docker://{name}"):
            raise SandboxError(f"{name[:200]!r} is no image's name")
        with store.using():
            if base := bases.BY_NAME.get(name):
                return store.add(making.base_image(base, self.arch))
            for spelling in (name, f"docker.io/{name}", references.full_name(name)):
                if digest := named_image(spelling, self.arch):
                    return digest
            is_public = not references.is_among(name, self.registries)
            return pulling.image(reference, self.pull, self.arch, is_public=is_public)
