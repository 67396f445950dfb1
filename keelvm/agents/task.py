"""What a user asks of an agent, and the checks that come before anything is built."""

import os
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from keelvm_build import accel, architectures
from keelvm_build.images import bases, references

from ..config import rulefiles
from ..config.generated import VmOptions
from ..config.kinds import File
from ..config.options import to_stored
from ..errors import SandboxError
from ..hosts.base import Host
from ..tasks import cpus
from .access import Access

MEMORY = 4 << 30
MAX_ATTEMPTS = 100
MAX_PROMPT = 120 << 10  # It is one argument of a command.


class Task(NamedTuple):
    """`run_agent` has the meaning of each."""

    agent: File
    prompt: str | None
    repo: File | None
    name: str | None
    attempts: int | None
    setup: str | None
    setup_allow: Sequence[str] | None
    check: str | None
    branch: str | None
    include: Sequence[str]
    arguments: Sequence[str]
    env: Mapping[str, str]
    host: str | Host | None
    options: VmOptions

    @property
    def host_name(self) -> str:
        host = os.environ.get("KEELVM_HOST", "") if self.host is None else self.host
        return host.strip().rstrip("/") if isinstance(host, str) else type(host).__name__

    def check_alone(self) -> None:
        """What is wrong whether or not the run is new."""
        for name in ("setup_allow", "include", "arguments"):
            if isinstance(getattr(self, name), str):
                raise TypeError(f"{name} takes a list, and not one item")
        to_stored(self.options)
        rulefiles.parse_rules(self.setup_allow or ())
        if not 1 <= (1 if self.attempts is None else self.attempts) <= MAX_ATTEMPTS:
            raise SandboxError(f"a run makes 1 to {MAX_ATTEMPTS} attempts, not {self.attempts}")
        if self.prompt is not None and not self.prompt.strip():
            raise SandboxError("the prompt is empty")
        if len(os.fsencode(self.prompt or "")) > MAX_PROMPT:
            raise SandboxError(
                f"a prompt has up to {MAX_PROMPT >> 10} KiB: put the rest in a file, "
                "and send that with --include"
            )
        if (self.attempts or 1) > 1 and self.options.get("mounts"):
            raise SandboxError("a sandbox with mounts cannot be forked, so it makes one attempt")
        image = self.options.get("image") or os.environ.get("KEELVM_IMAGE")
        is_bare = isinstance(image, str) and not (
            bases.named(image) or image.startswith(("/", "."))
        )
        if is_bare and os.path.isfile(str(image)) and not references.LIKE_A_FILE.search(str(image)):
            raise SandboxError(
                f"{image} is also a file here. Write ./{image} for that, or docker://{image}"
            )

    def machine(self, access: Access) -> VmOptions:
        """The options of a new sandbox, but for its harnesses."""
        given, arch = self.options, architectures.choose(self.options.get("arch"))
        is_emulated = not self.host_name and (arch.is_foreign or accel.kvm_problem())
        options = VmOptions(
            memory=MEMORY, cpus=1 if is_emulated else min(4, cpus()), idle_timeout="15m"
        )
        options["arch"] = arch.name
        if given.get("snapshot"):
            options["cold"] = True  # Its memory was saved without the agent's disk.
        elif not given.get("root_disk"):
            options["image"] = os.environ.get("KEELVM_IMAGE") or bases.DEFAULT.name
        options.update({key: value for key, value in given.items() if value is not None})  # type: ignore[typeddict-item]
        options["allow"] = [*access.rules.values(), *(given.get("allow") or ())]
        options["secrets"] = access.secrets
        return options
