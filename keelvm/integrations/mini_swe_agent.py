"""An environment for mini-swe-agent. Run as a program, it is that agent's runner for SWE-bench."""

import os
import platform
from typing import Any

from minisweagent.exceptions import Submitted
from minisweagent.utils.serialize import recursive_merge
from pydantic import BaseModel

from keelvm import Sandbox

MAX_OUTPUT = 64 << 20

_SUBMIT = "COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"
_ONE_STREAM = ["/bin/sh", "-c", 'exec "$@" 2>&1', "sh"]


class KeelvmEnvironmentConfig(BaseModel):
    """As for its Docker. `options` are a sandbox's, such as `allow`, `memory` and `host`."""

    image: str | None = None
    cwd: str = "/"
    env: dict[str, str] = {}
    forward_env: list[str] = []
    timeout: int = 30
    interpreter: list[str] = ["bash", "-lc"]
    container_timeout: str = "2h"
    options: dict[str, Any] = {}


class KeelvmEnvironment:
    """Its sandbox ends with `cleanup`, with this object, or with this process."""

    _box: Sandbox | None = None

    def __init__(self, *, config_class: type = KeelvmEnvironmentConfig, **settings: Any) -> None:
        self.config = config = config_class(**settings)
        options = {"image": config.image, "memory": "4G", "lifetime": config.container_timeout}
        self._box = box = Sandbox.start(**options | config.options)
        box.files.mkdir(config.cwd, user="0:0")

    def execute(
        self, action: dict[str, Any], cwd: str = "", *, timeout: int | None = None
    ) -> dict[str, Any]:
        assert self._box, "it has been cleaned up"
        config = self.config
        env = {name: os.environ[name] for name in config.forward_env if name in os.environ}
        try:
            done = self._box.run(
                [*_ONE_STREAM, *config.interpreter, action.get("command", "")],
                workdir=cwd or config.cwd,
                env=env | config.env,
                timeout=(timeout := timeout or config.timeout),
                max_output=MAX_OUTPUT,
                text=True,
            )
        except (OSError, ValueError) as error:
            return _failure("", error)
        if done.outcome == "timed_out":
            return _failure(done.stdout, TimeoutError(f"it timed out after {timeout} seconds"))
        if done.truncated:
            return _failure(done.stdout, OverflowError(f"{done.truncated} bytes are left out"))
        first, _, rest = done.stdout.lstrip().partition("\n")
        if first.strip() == _SUBMIT and not done.exit_code:
            extra = {"exit_status": "Submitted", "submission": rest}
            raise Submitted({"role": "exit", "content": rest, "extra": extra})
        return {"output": done.stdout, "returncode": done.exit_code, "exception_info": ""}

    def get_template_vars(self, **more: Any) -> dict[str, Any]:
        return dict(recursive_merge(self.config.model_dump(), platform.uname()._asdict(), more))

    def serialize(self) -> dict[str, Any]:
        """Without `options`, which may have a secret's value."""
        settings = self.config.model_dump(mode="json", exclude={"options"})
        name = f"{type(self).__module__}.{type(self).__name__}"
        return {"info": {"config": {"environment": settings, "environment_type": name}}}

    def cleanup(self) -> None:
        if box := self._box:
            self._box = None
            box.stop()

    def __del__(self) -> None:
        self.cleanup()


def _failure(output: str, error: Exception) -> dict[str, Any]:
    return {
        "output": output,
        "returncode": -1,
        "exception_info": f"An error occurred while executing the command: {error}",
        "extra": {"exception_type": type(error).__name__, "exception": str(error)},
    }


def stand_in_for_docker() -> None:
    """The runner for SWE-bench tells only the environments that it knows an instance's image."""
    from minisweagent import environments

    environments._ENVIRONMENT_MAPPING["docker"] = f"{__spec__.name}.KeelvmEnvironment"


if __name__ == "__main__":
    from minisweagent.run.benchmarks.swebench import app

    stand_in_for_docker()
    app()
