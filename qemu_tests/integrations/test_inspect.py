"""Inspect's own checks of a sandbox, and whole evaluations with its mock model."""

import os
import shutil
import subprocess
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import pytest
from inspect_ai.log import list_eval_logs, read_eval_log
from inspect_ai.util._sandbox import self_check

from keelvm import Sandbox, SandboxError
from keelvm.integrations.inspect_ai import setups
from keelvm.integrations.inspect_ai.provider import KeelvmSandboxEnvironment as Provider
from keelvm_build import debian
from keelvm_build.architectures import ALL, HOST

[FOREIGN] = [arch for arch in ALL if arch.is_foreign]
EXAMPLE = Path(__file__).parents[2] / "examples/inspect_eval/task.py"
ONE = """services:
  default:
    user: user
    environment: ["WORD=${WORD:-up}"]
    command: sh -c 'echo $$WORD > /dev/shm/up; exec sleep 9999'
    healthcheck: {test: test -s /dev/shm/up}
x-keelvm: {pool: 1}
"""
TWO = """services:
  site:
    build: .
    image: built
    command: busybox httpd -f -p 80 -h /site
    volumes: [./site:/site]
  agent:
    image: built
    x-default: true
    command: busybox sleep 9999
    working_dir: /work
x-keelvm: {pool: 1, memory: 2G, build_allow: []}
"""
NO_TOKENIZER = """
from inspect_ai.model import ModelAPI
async def none(*_): return 0
ModelAPI.count_tokens = ModelAPI.count_text_tokens = none  # Inspect would download one.
"""
BUSYBOX = """FROM scratch
COPY busybox /bin/
RUN ["/bin/busybox", "sh", "-c", "busybox --install -s /bin; echo root:x:0:0::/: > /etc/passwd"]
"""


@asynccontextmanager
async def sample(file):
    await Provider.task_init("checks", str(file))
    try:
        environments = await Provider.sample_init("checks", str(file), {})
        try:
            yield environments
        finally:
            await Provider.sample_cleanup("checks", str(file), environments, False)
    finally:
        await Provider.task_cleanup("checks", str(file), True)


def inspect(*words, cwd):
    env = os.environ | {"INSPECT_DISPLAY": "plain"}
    subprocess.run(
        [Path(sys.executable).with_name("inspect"), *words], cwd=cwd, env=env, check=True
    )


def last_log(folder):
    return read_eval_log(list_eval_logs(str(folder / "logs"))[0])


@pytest.fixture
def busybox(tmp_path):
    debian.unpack(
        list(debian.download("busybox-static_package", ["busybox-static"]).iterdir()),
        tmp_path / "deb",
    )
    (context := tmp_path / "context").mkdir()
    shutil.copy(tmp_path / "deb/usr/bin/busybox", context)
    (context / "Dockerfile").write_text(BUSYBOX)
    return context


class TestOneService:
    @pytest.fixture(scope="class")
    async def environment(self, tmp_path_factory):
        (file := tmp_path_factory.mktemp("one") / "compose.yaml").write_text(
            ONE, "utf-8-sig", newline="\r\n"
        )
        async with sample(file) as environments:
            yield environments["default"]

    @pytest.mark.anyio
    @pytest.mark.parametrize("name", self_check.__all__)
    async def test_inspects_own_check(self, environment, name):
        await getattr(self_check, name)(environment)

    @pytest.mark.anyio
    async def test_its_command_has_run(self, environment):
        assert await environment.read_file("/dev/shm/up") == "up\n"


@pytest.mark.anyio
async def test_several_services_run_in_docker(busybox):
    (busybox / "site").mkdir()
    (busybox / "compose.yaml").write_text(TWO)
    async with sample(busybox / "compose.yaml") as environments:
        assert list(environments) == ["agent", "site"]
        agent, site = environments.values()
        await site.write_file("/site/page", "served")
        assert (await agent.exec(["wget", "site/page"], timeout=60)).success
        assert await agent.read_file("/work/page") == "served"
        for name in (
            "read_file_not_found",
            "read_file_is_directory",
            "exec_timeout_kills_process",
            "exec_permission_error",
            "exec_input_binary",
        ):
            await getattr(self_check, f"test_{name}")(agent)


@pytest.mark.anyio
@pytest.mark.parametrize(
    "rest", [f"    platform: linux/{FOREIGN.machine}", f"x-keelvm: {{arch: {FOREIGN.name}}}"]
)
async def test_a_services_architecture_reaches_its_build(tmp_path, rest):
    (tmp_path / "Dockerfile").write_text(f"FROM --platform=linux/{HOST.name} minimal\n")
    (tmp_path / "compose.yaml").write_text(f"services:\n  default:\n    build: .\n{rest}\n")
    with pytest.raises(SandboxError, match=f"the guest is {FOREIGN.name}"):
        async with sample(tmp_path / "compose.yaml"):
            pass


def test_the_example_scores_as_it_should(tmp_path):
    inspect("eval", shutil.copy(EXAMPLE, tmp_path).rpartition("/")[2], cwd=tmp_path)
    results = last_log(tmp_path).results
    assert (results.completed_samples, results.scores[0].metrics["accuracy"].value) == (20, 0.8)
    assert (Sandbox.list(), Sandbox.list_snapshots()) == ([], [])


def test_a_dockerfile_is_found_and_what_is_left_is_cleaned_up_by_labels(busybox, snippet):
    (busybox / "task.py").write_text(snippet("Inspect") + NO_TOKENIZER)
    (busybox / "Dockerfile").write_text(BUSYBOX + "WORKDIR /built\n")
    with Sandbox.start("other") as other:
        inspect("eval", "task.py", "--model=mockllm/model", "--no-sandbox-cleanup", cwd=busybox)
        assert last_log(busybox).status == "success"
        [left] = Sandbox.list(labels={"inspect": "hello"})
        with Sandbox.connect(left.name) as box:
            assert box.files.read("/built/note") == b"Hello"
        inspect("sandbox", "cleanup", "keelvm", cwd=busybox)
        assert [info.name for info in Sandbox.list()] == [other.name]


@pytest.mark.anyio
async def test_a_samples_metadata_are_variables(tmp_path):
    (file := tmp_path / "compose.yaml").write_text(
        "services: {a: {image: 'a:${SAMPLE_METADATA_A_B:?}'}}"
    )
    setup = await setups.load(str(file), {"a b": 1})
    assert (setup.project.services["a"]["image"], setups.uses_metadata(str(file))) == ("a:1", True)
