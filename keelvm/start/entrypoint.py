"""Running an image's ENTRYPOINT and CMD as a service, by a harness that is made up for it."""

from keelvm_build import disks, store
from keelvm_build.images import settings as image_settings
from keelvm_build.images.settings import Settings

from ..errors import SandboxError
from ..home.records import Config

NAME = "entrypoint"

_SECOND = 10**9
_LEAST_WAIT = 120


def adjusted(config: Config) -> dict[str, str]:
    """The sandbox's harnesses, with or without that one as `run_entrypoint` has just been set."""
    if not config.run_entrypoint:
        return {name: digest for name, digest in config.harnesses.items() if name != NAME}
    if NAME in config.harnesses:
        raise SandboxError(f"the image's command runs as {NAME!r}, and a harness has that name")
    settings = image_settings.read(store.path(config.image)) if config.image else Settings()
    return config.harnesses | {NAME: store.add(disks.made_up_harness(manifest(settings)))}


def manifest(settings: Settings) -> dict[str, object]:
    if not (command := [*(settings.Entrypoint or ()), *(settings.Cmd or ())]):
        raise SandboxError("the image has no ENTRYPOINT or CMD")
    fields: dict[str, object] = {"name": NAME, "mount": f"/run/keelvm-{NAME}", "command": command}
    fields["workdir"] = settings.WorkingDir or "/"
    check = settings.Healthcheck
    if check and len(check.Test or ()) > 1 and check.Test and check.Test[0] != "NONE":
        kind, *words = check.Test
        shell = settings.Shell or ["/bin/sh", "-c"]
        fields["ready.command"] = [*shell, " ".join(words)] if kind == "CMD-SHELL" else words
        # As long as Docker takes to call it unhealthy.
        attempt = (check.Interval or 30 * _SECOND) + (check.Timeout or 30 * _SECOND)
        wait = (check.StartPeriod + (check.Retries or 3) * attempt) / _SECOND
        fields["ready.timeout"] = max(wait, _LEAST_WAIT)
    return fields
