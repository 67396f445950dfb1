"""What Harbor calls for a trial."""

import asyncio
import codecs
import hashlib
import json
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

from harbor.environments.base import BaseEnvironment, ExecResult
from harbor.environments.capabilities import (
    EnvironmentCapabilities,
    EnvironmentResourceCapabilities,
)
from harbor.environments.definition import (
    COMPOSE_FILE_NAME,
    require_agent_environment_definition,
    should_use_prebuilt_docker_image,
)
from harbor.environments.docker.compose_env import ComposeInfraEnvVars, legacy_log_mount_env_vars
from harbor.environments.options import EnvironmentOptions
from harbor.models.task.config import NetworkMode, NetworkPolicy
from pydantic import Field

from keelvm import AsyncSandbox, SandboxError
from keelvm.compose import images, reading, setups, whole_vm
from keelvm.compose.services import Service, docker
from vsock_rpc import UnknownUser

from .. import leftovers
from . import prepared

MAIN = "main"
MAX_OUTPUT = 256 << 20


class Options(EnvironmentOptions):
    host: str | None = Field(None, description="A server's URL, `ray` or `ray:ADDRESS`.")
    allow: list[str] = Field([], description="Rules that hold beside the task's own policy.")
    build_allow: list[str] = Field(["*"], description="What a Dockerfile's steps may reach.")
    registries: list[str] = Field([], description="Those whose images get your credentials.")
    host_proxy: bool = Field(False, description="Have the gateway go by your $HTTPS_PROXY.")
    kept: int = Field(100, ge=0, description="How many tasks stay set up, each as a snapshot.")


class KeelvmEnvironment(BaseEnvironment):
    """A task's only service is a VM. Several run under Docker, inside one."""

    options_model = Options
    options: Options

    _box: AsyncSandbox | None = None
    _services: dict[str, Service]

    @staticmethod
    def type() -> str:
        return "keelvm"

    @property
    def capabilities(self) -> EnvironmentCapabilities:
        return EnvironmentCapabilities(
            disable_internet=True,
            network_allowlist=True,
            network_allowlist_hostnames=True,
            network_allowlist_wildcard_hostnames=True,
            dynamic_network_policy=True,
            docker_compose=True,
        )

    @classmethod
    def resource_capabilities(cls) -> EnvironmentResourceCapabilities:
        return EnvironmentResourceCapabilities(
            cpu_limit=True, memory_limit=True, fractional_cpus=True
        )

    @property
    def _uses_compose(self) -> bool:
        return bool(self._compose_files())

    def _validate_definition(self) -> None:
        require_agent_environment_definition(
            self.environment_dir,
            docker_image=self.task_env_config.docker_image,
            extra_docker_compose_paths=self.extra_docker_compose_paths,
        )
        if self._host_mounts:
            raise ValueError("keelvm gives a trial no mounts, since it is a copy of a snapshot")

    async def start(self, force_build: bool) -> None:
        project = await asyncio.to_thread(self._read, force_build)
        given, host = self.options, await asyncio.to_thread(leftovers.find_host, self.options.host)
        options: Any = {"allow": self._rules(self.network_policy), "host_proxy": given.host_proxy}
        options["labels"] = {"harbor": self.environment_name}
        if storage := self._effective_storage_mb:
            options["disk_size"] = max(storage, 256) << 20
        if not whole_vm.can_run(project):
            options["image"] = "minimal"
        builds = images.Builds(
            given.build_allow, given.registries, given.host_proxy, not force_build, self._log
        )
        folders = self._mount_targets(writable_only=True)
        inputs = [
            self.environment_id,
            self._enable_environment_dir_upload,
            project.project,
            options,
            folders,
        ]
        key = hashlib.sha256(json.dumps(inputs, sort_keys=True).encode()).hexdigest()

        async def set_up() -> prepared.Started:
            self._box, self._services = await setups.start(project, options, builds, host=host)
            await self._upload_environment_dir_after_start()
            await self.ensure_dirs(folders)
            return self._box, self._services

        self._box, self._services = await prepared.start(key, given.host, given.kept, set_up)

    async def stop(self, delete: bool) -> None:
        if box := self._box:
            self._box = None
            try:
                if not delete:
                    name = re.sub(r"[^A-Za-z0-9_.-]", "-", f"trial-{self.session_id[-56:]}")
                    self.logger.info("it is kept as the snapshot %s", await box.snapshot(name))
            finally:
                await prepared.stop(box, self.options.host)

    async def exec(
        self,
        command: str,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: str | int | None = None,
    ) -> ExecResult:
        cwd, env = cwd or self.task_env_config.workdir, self._merge_env(env)
        return await self._run(
            MAIN, ["bash", "-c", command], cwd, env, timeout_sec, self._resolve_user(user)
        )

    async def service_exec(
        self,
        command: str,
        *,
        service: str | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: str | int | None = None,
    ) -> ExecResult:
        if service is None or service == MAIN:
            return await self.exec(command, cwd, env, timeout_sec, user)
        return await self._run(service, ["sh", "-c", command], cwd, env, timeout_sec, user)

    async def upload_file(self, source_path: Path | str, target_path: str) -> None:
        await self._service(MAIN).upload(self._running(), Path(source_path), target_path)

    async def upload_dir(self, source_dir: Path | str, target_dir: str) -> None:
        await self._service(MAIN).upload(self._running(), Path(source_dir), target_dir)

    async def download_file(self, source_path: str, target_path: Path | str) -> None:
        await self._download(MAIN, source_path, target_path, "file")

    async def download_dir(self, source_dir: str, target_dir: Path | str) -> None:
        await self._download(MAIN, source_dir, target_dir, "dir")

    async def service_download_file(
        self, source_path: str, target_path: Path | str, *, service: str | None = None
    ) -> None:
        await self._download(service or MAIN, source_path, target_path, "file")

    async def service_download_dir(
        self, source_dir: str, target_dir: Path | str, *, service: str | None = None
    ) -> None:
        await self._download(service or MAIN, source_dir, target_dir, "dir")

    async def stop_service(self, service: str) -> None:
        if container := self._service(service).container:
            await docker(self._running(), "stop", container)
        else:
            for job in await self._running().jobs():
                if not job.outcome:
                    await (await self._running().attach(job.id)).kill()

    async def _apply_network_policy(self, network_policy: NetworkPolicy) -> None:
        before, after = self._rules(self.network_policy), self._rules(network_policy)
        if gone := [rule for rule in before if rule not in after]:
            await self._running().deny(*gone)
        if after:  # All of them, since a name that is denied may be in one of the user's too.
            await self._running().allow(*after)

    def _rules(self, policy: NetworkPolicy) -> list[str]:
        own = {NetworkMode.PUBLIC: ["*"], NetworkMode.ALLOWLIST: policy.allowed_hosts}
        names = own.get(policy.network_mode, [])
        if odd := next((name for name in names if not re.fullmatch(r"[\w.*-]+", name)), None):
            raise ValueError(f"{odd!r} is no host's name")  # A rule could name a route or a file.
        return [*names, *self.options.allow]

    def _compose_files(self) -> list[Path]:
        own = self.environment_dir / COMPOSE_FILE_NAME
        return [*[own] * own.exists(), *self.extra_docker_compose_paths]

    def _read(self, force_build: bool) -> reading.Project:
        """As Harbor lays its own files under and over the task's, for Docker."""
        folder, image = self.environment_dir.resolve(), self.task_env_config.docker_image
        main: dict[str, Any] = {"command": ["sh", "-c", "sleep infinity"]}
        if should_use_prebuilt_docker_image(folder, docker_image=image, force_build=force_build):
            main["image"] = image
        elif (folder / "Dockerfile").exists():
            main["build"] = {"context": str(folder)}
        cpus, memory = self._effective_cpus, self._effective_memory_mb
        own = ComposeInfraEnvVars(
            main_image_name=MAIN,
            context_dir=str(folder),
            prebuilt_image_name=image,
            cpus=cpus,
            memory=memory and f"{memory}M",
        ).to_env_dict()
        # Not this machine's variables: a task has to ask for those in its own settings.
        env = (
            self._startup_env() | own | legacy_log_mount_env_vars(self._mounts, host_value="target")
        )
        files: list[Any] = [
            {"services": {MAIN: main}},
            *self._compose_files(),
            {"services": {MAIN: {"environment": self._startup_env()}}},
        ]
        within = [folder.parent, *(path.parent for path in self.extra_docker_compose_paths)]
        project = reading.read(files, folder, env, within)
        service = project.services[MAIN]
        limits = service.get("deploy", {}).get("resources", {}).get("limits", {})
        if cpus and "cpus" not in limits:
            service.setdefault("cpus", cpus)
        if memory and "memory" not in limits:
            service.setdefault("mem_limit", memory << 20)
        return project

    async def _run(
        self,
        service: str,
        words: list[str],
        cwd: str | None,
        env: dict[str, str] | None,
        timeout: int | None,
        user: str | int | None,
    ) -> ExecResult:
        try:
            done = await self._service(service).run(
                self._running(),
                words,
                workdir=cwd,
                env=env,
                timeout=timeout,
                user=None if user is None else str(user),
                max_output=MAX_OUTPUT,
                on_stdout=self._passing_on("stdout"),
                on_stderr=self._passing_on("stderr"),
            )
        except (FileNotFoundError, NotADirectoryError, PermissionError, UnknownUser) as error:
            return ExecResult(stderr=f"{error}\n", return_code=126)
        if done.outcome == "timed_out":
            raise RuntimeError(f"Command timed out after {timeout} seconds")
        stdout, stderr = (data.decode(errors="replace") for data in (done.stdout, done.stderr))
        if done.truncated:
            stderr += f"\nkeelvm: {done.truncated} bytes in the middle of the output are left out\n"
        return ExecResult(stdout=stdout, stderr=stderr, return_code=done.exit_code)

    def _passing_on(self, stream: str) -> Callable[[bytes], object] | None:
        callback = self._output_callback()
        decoder = codecs.getincrementaldecoder("utf-8")("replace")

        async def pass_on(data: bytes) -> None:
            await callback(decoder.decode(data), stream)

        return pass_on if callback else None

    async def _download(
        self, service: str, source: str, target: Path | str, expect: Literal["file", "dir"]
    ) -> None:
        try:
            await self._service(service).download(self._running(), source, Path(target), expect)
        except PermissionError as error:  # The rest has been copied.
            if expect == "file" or not os.access(target, os.W_OK):
                raise
            self.logger.warning("%s", error)

    def _service(self, name: str) -> Service:
        self._running()  # Harbor asks for a trial's logs even after a start that has failed.
        if name not in self._services:
            raise SandboxError(f"the task has no service {name!r}")
        return self._services[name]

    def _running(self) -> AsyncSandbox:
        if not self._box:
            raise SandboxError("the environment has not been started")
        return self._box

    def _log(self, output: bytes) -> None:
        self.logger.debug("%s", output.decode(errors="replace").rstrip())
