"""Running a project's only service as the VM itself, with no Docker."""

import json
import math
from contextlib import suppress
from typing import Any

import anyio

from vsock_rpc.internal import parse_duration

from .. import readiness
from ..config.generated import VmOptions
from ..errors import SandboxError
from ..sandbox import AsyncSandbox
from .reading import Project
from .services import ROOT, Service

# A VM honours these, or has no need of them. Any other key gets its service a real container.
_KEYS = {"image", "build", "command", "entrypoint", "working_dir", "user", "healthcheck"}
_KEYS |= {"environment", "env_file", "network_mode", "privileged", "cpus", "mem_limit", "networks"}
_KEYS |= {"init", "stop_grace_period", "tty", "stdin_open", "pull_policy", "platform", "expose"}
_OWN_MEMORY = 192  # MiB for the kernel and PID 1, which a container's limit does not count.


def can_run(project: Project) -> bool:
    first, *others = project.services.values()
    is_plain = first.get("networks") in (None, {"default": None}) and first.keys() <= _KEYS
    return is_plain and not others


def options(service: dict[str, Any]) -> VmOptions:
    found: VmOptions = {"privileged": service.get("privileged")}
    if cpus := service.get("cpus"):
        found["cpus"] = math.ceil(cpus)
    if memory := int(service.get("mem_limit", 0)):
        found["memory"] = math.ceil(memory / 2**20) + _OWN_MEMORY << 20
    return found


async def start(box: AsyncSandbox, given: dict[str, Any]) -> Service:
    """Run its command, and return once it is healthy."""
    if workdir := given.get("working_dir"):
        await box.files.mkdir(workdir, user=ROOT)
    user = given.get("user")
    limits = {"max_cpus": given.get("cpus"), "max_memory": int(given.get("mem_limit", 0))}
    service = Service(
        workdir or (await box.files.stat(".", user=user)).path,
        user=user,
        env={
            name: value for name, value in given.get("environment", {}).items() if value is not None
        },
        limits={name: value for name, value in limits.items() if value},
    )
    own: dict[str, Any] = {}
    with suppress(FileNotFoundError):
        own = json.loads(await box.files.read("/.keelvm/commands.json", length=1 << 20))
    if (entrypoint := given.get("entrypoint")) is None:
        entrypoint = own.get("Entrypoint") or []
    else:
        own.pop("Cmd", None)
    command = entrypoint + (
        own.get("Cmd") or [] if given.get("command") is None else given["command"]
    )
    job = None
    if command:
        where: dict[str, Any] = {"workdir": service.workdir, "user": user, "env": service.env}
        job = await box.spawn(
            command, detach=True, max_output=readiness.KEPT_OUTPUT, **where, **service.limits
        )
    health = given.get("healthcheck", {})
    test = health.get("test") or (own.get("Healthcheck") or {}).get("Test")
    if test and test[0] != "NONE" and not health.get("disable"):
        check = ["/bin/sh", "-c", test[1]] if test[0] == "CMD-SHELL" else test[1:]

        timeout, patience = _time_limits(health, own.get("Healthcheck") or {})
        deadline = anyio.current_time() + patience

        async def passes() -> bool:
            done = await service.run(box, check, max_output=readiness.KEPT_OUTPUT, timeout=timeout)
            if done.exit_code and anyio.current_time() > deadline:
                said = (done.stdout + done.stderr).decode(errors="replace")
                raise SandboxError(f"the service is unhealthy after {patience:.0f} s: {said}")
            return not done.exit_code

        await readiness.wait_until_ready(job, passes, " ".join(test[1:]))
    return service


def _time_limits(given: dict[str, Any], images: dict[str, Any]) -> tuple[float, float]:
    """The seconds for one check, and the most that Docker would wait for one to pass."""

    def seconds(name: str, default: float) -> float:
        own = images.get(name.title().replace("_", ""), 0) / 1e9
        return (parse_duration(given[name]) if name in given else own) or default

    timeout, retries = seconds("timeout", 30), given.get("retries") or images.get("Retries") or 3
    return timeout, seconds("start_period", 0) + retries * (seconds("interval", 30) + timeout)
