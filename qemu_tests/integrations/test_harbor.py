"""Harbor's own command on tasks with known solutions, and mini-swe-agent's environment."""

import os
import shlex
import subprocess
import sys
import time
from pathlib import Path

import harbor_tasks as tasks
import pytest
from harbor_tasks import HARBOR, run

from keelvm import Sandbox, build_image


@pytest.fixture(autouse=True)
def nothing_reaches_out(monkeypatch, tmp_path):
    monkeypatch.setenv("HARBOR_TELEMETRY", "0")
    monkeypatch.setenv("LITELLM_LOCAL_MODEL_COST_MAP", "True")
    monkeypatch.setenv("MSWEA_GLOBAL_CONFIG_DIR", str(tmp_path))


def nothing_is_left(**host):
    return (Sandbox.list(**host), Sandbox.list_snapshots(**host)) == ([], [])


def test_the_oracle_solves_each_task_twice(tmp_path):
    names = [make(tmp_path / "set").name for make in (tasks.database, tasks.heredocs)]
    assert run(tmp_path / "set", "oracle", "-k2", "-n2") == sorted(
        (name, "{'reward': 1.0}") for name in names * 2
    )
    dumps = [path.read_bytes()[:5] for path in tmp_path.glob("oracle/**/dump.rdb")]
    assert (dumps, nothing_is_left()) == ([b"REDIS"] * 2, True)


@pytest.mark.timeout(3000)
def test_with_conda_too_the_oracle_scores_1_and_an_idle_agent_0(tmp_path):
    makers = tasks.conda, tasks.database, tasks.heredocs
    names = [make(tmp_path / "set").name for make in makers]
    assert run(tmp_path / "set", "oracle", "-k2", "-n2") == sorted(
        (name, "{'reward': 1.0}") for name in names * 2
    )
    assert run(tmp_path / "set", "nop", "-n2") == [(name, "{'reward': 0.0}") for name in names]


def test_a_run_that_is_killed_leaves_nothing(tmp_path):
    task = tasks.write(tmp_path / "slow", {"Dockerfile": "FROM minimal"}, "sleep 999", "true")
    with subprocess.Popen([*HARBOR, "-p", task, "-k2", "-n2", "-o", tmp_path / "jobs"]) as harbor:
        while len(Sandbox.list()) < 2 or not Sandbox.list_snapshots():
            assert harbor.poll() is None
            time.sleep(0.2)
        harbor.kill()
    while not nothing_is_left():
        time.sleep(0.2)


def test_it_runs_on_a_server_that_has_none_of_the_images(tmp_path, monkeypatch):
    names = [make(tmp_path / "set").name for make in (tasks.database, tasks.heredocs)]
    program = Path(sys.prefix).parent / "bin/keelvm"  # That environment has the server's packages.
    serve = [program, "serve", "--listen", "127.0.0.1:0", "--allow", "*"]
    env = os.environ | {"KEELVM_HOME": str(tmp_path / "server")}
    with subprocess.Popen(serve, env=env, stdout=subprocess.PIPE, text=True) as server:
        try:
            given = {}
            while not given.keys() >= {"KEELVM_HOST", "KEELVM_API_KEY"}:
                given.update([shlex.split(server.stdout.readline())[1].split("=", 1)])
            url = given["KEELVM_HOST"]
            monkeypatch.setenv("KEELVM_API_KEY", given["KEELVM_API_KEY"])
            assert run(tmp_path / "set", "oracle", "-k2", "-n2", "--ek", f"host={url}") == sorted(
                (name, "{'reward': 1.0}") for name in names * 2
            )
            assert nothing_is_left(host=url)
        finally:
            server.terminate()


def test_it_runs_on_ray(tmp_path, run_in_a_cluster):
    assert run(tasks.database(tmp_path / "set").parent, "nop") == [("database", "{'reward': 0.0}")]
    run_in_a_cluster("harbor_in_a_cluster.py")


def test_mini_swe_agent_works_in_an_image_laid_out_as_for_swe_bench(tmp_path):
    from minisweagent.config import get_config_from_spec
    from minisweagent.exceptions import Submitted
    from minisweagent.run.benchmarks import swebench

    from keelvm.integrations import mini_swe_agent

    (tmp_path / "Dockerfile").write_text("""FROM minimal
RUN <<END
mkdir -p /opt/miniconda3/envs/testbed/bin /testbed && cd /testbed
ln -s /usr/bin/python3 /opt/miniconda3/envs/testbed/bin/python
echo 'PATH=/opt/miniconda3/envs/testbed/bin:$PATH' > /root/.bashrc
git init -q && echo old > file && git add file
END
""")
    instance = {"image_name": build_image(tmp_path, name="swebench/example:1", allow=[])}
    mini_swe_agent.stand_in_for_docker()
    environment = swebench.get_sb_environment(get_config_from_spec("swebench.yaml"), instance)

    def execute(command, **options):
        return environment.execute({"command": command}, **options)

    done = execute("pwd; which python >&2; echo new > file; exit 3")
    assert (done["output"].split(), done["returncode"]) == (
        ["/testbed", "/opt/miniconda3/envs/testbed/bin/python"],
        3,
    )
    late = execute("echo begun; sleep 99", timeout=5)
    assert (late["output"], late["returncode"]) == ("begun\n", -1)
    with pytest.raises(Submitted) as submitted:
        execute("echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT && git diff")
    assert submitted.value.messages[0]["extra"]["submission"].endswith("-old\n+new\n")
    assert environment.get_template_vars()["cwd"] == "/testbed"
    environment.cleanup()
    assert Sandbox.list() == []
