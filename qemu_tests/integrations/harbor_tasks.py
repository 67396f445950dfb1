"""Tasks for Harbor, each with a solution, and running them. They are written as for Docker."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

from keelvm.home import images
from keelvm_build import cache, store
from keelvm_build.images import making

HARBOR = [Path(sys.executable).with_name("harbor"), "run", "--yes", "--quiet"]
HARBOR += ["--env", "keelvm.integrations.harbor:KeelvmEnvironment"]
VERIFY = """#!/bin/bash
( set -ex; {} )
if [ $? = 0 ]; then echo 1; else echo 0; fi > /logs/verifier/reward.txt
"""
SETTINGS = """schema_version = "1.4"
{top}
[verifier]
timeout_sec = 300
[agent]
timeout_sec = 300
[environment]
build_timeout_sec = 1800
cpus = 1
memory_mb = 512
{environment}
"""


def run(folder, agent, *flags):
    """Each trial's task, and its reward or else its error."""
    command = [*HARBOR, "-p", folder, "-a", agent, "-o", jobs := folder.parent / agent, *flags]
    subprocess.run(command, check=True)
    trials = [json.loads(path.read_text()) for path in jobs.glob("*/*/result.json")]
    return sorted(
        (trial["task_name"], str(trial["exception_info"] or trial["verifier_result"]["rewards"]))
        for trial in trials
    )


def write(folder, files, solution, check, top="", environment=""):
    files = {f"environment/{name}": text for name, text in files.items()}
    files["task.toml"] = SETTINGS.format(top=top, environment=environment)
    files["instruction.md"] = "Make the tests pass.\n"
    files["solution/solve.sh"] = f"#!/bin/bash\nset -e\n{solution}\n"
    files["tests/test.sh"] = VERIFY.format(check)
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def heredocs(folder):
    """Its solution leaves a server running, and each trial must begin with no answer."""
    dockerfile = """FROM minimal
WORKDIR /app
ARG WORD=built
RUN cat > main.py << 'EOF'
from pathlib import Path
print(Path("word").read_text().upper(), end="")
EOF
COPY <<EOF word
$WORD
EOF
"""
    solution = """[ ! -e answer ]
python3 main.py > answer
nohup python3 -m http.server 8000 > /dev/null 2>&1 &
until curl -s localhost:8000 > /dev/null; do sleep 0.2; done"""
    check = """[ "$(curl -s localhost:8000/answer) $GIVEN" = "BUILT by the task" ]
getent hosts example.com && curl -fsS -m 20 https://example.com && exit 1
python3 -c 'b"x" * (700 << 20)' && exit 1; true"""
    environment = 'network_mode = "no-network"\nenv = {GIVEN = "by the task"}'
    return write(folder / "heredocs", {"Dockerfile": dockerfile}, solution, check, "", environment)


def database(folder):
    """An application that counts in Redis. The count is collected from that service too."""

    def build(into):
        making.build(making.Recipe(packages=["redis-server"]), into / "image.sqfs")

    with store.using():
        images.add(
            "example/redis:8", store.add(cache.entry("redis_image", [], build) / "image.sqfs")
        )
    compose = """services:
  main:
    depends_on: {app: {condition: service_healthy}}
  app:
    image: minimal
    command: python3 /srv/app.py
    volumes: [./srv:/srv]
    environment: {STEP: "${STEP}", COLOR: no}
    depends_on: {db: {condition: service_healthy}}
    healthcheck: {test: "bash -c ': > /dev/tcp/localhost/80'", interval: 2s, retries: 99}
  db:
    image: example/redis:8
    command: redis-server --protected-mode no --dir /tmp
    user: 33:33
    healthcheck: {test: [CMD, redis-cli, ping], interval: 2s, retries: 99}
"""
    app = """import os, socket, socketserver
class Count(socketserver.StreamRequestHandler):
    def handle(self):
        if self.rfile.readline():
            with socket.create_connection(("db", 6379)) as db:
                db.sendall(f"INCRBY n {os.environ['STEP']}\\r\\nSAVE\\r\\n".encode())
                self.wfile.write(db.makefile("rb").readline().strip() + os.environb[b"COLOR"])
socketserver.TCPServer(("", 80), Count).serve_forever()
"""
    files = {"Dockerfile": "FROM minimal\n", "docker-compose.yaml": compose}
    files |= {"srv/app.py": app, ".env": "STEP=5\n"}
    ask = "exec 3<> /dev/tcp/app/80; echo >&3"
    check = f'{ask}; [ "$(cat <&3)" = :10no ]'
    top = 'artifacts = [{source = "/tmp/dump.rdb", service = "db"}]'
    return write(folder / "database", files, f"{ask}; cat <&3", check, top)


def conda(folder):
    """Its environment is made from conda-forge's packages, which the host fetches."""

    def build(into):
        with cache.scratch() as root:
            command = ["micromamba", "create", "-yqn", "task", "-c", "conda-forge", "python=3.12"]
            subprocess.run([*command, "--root-prefix", root, "--download-only"], check=True)
            for package in (*root.glob("pkgs/**/*.conda"), *root.glob("pkgs/**/*.tar.bz2")):
                shutil.copy(package, into)

    dockerfile = """FROM minimal
COPY micromamba /opt/conda/bin/
ENV PATH=/opt/conda/bin:$PATH MAMBA_ROOT_PREFIX=/opt/conda
RUN --mount=source=packages,target=/packages \\
    micromamba create --yes --quiet --offline --no-pyc --name task /packages/* && \\
    ln -s /usr/bin/python3 /opt/conda/bin/python
RUN echo 'eval "$(/opt/conda/bin/micromamba shell hook -s bash)"' >> ~/.bashrc && \\
    echo 'micromamba activate task' >> ~/.bashrc
"""
    solution = "bash -lc 'python -c \"import sys; print(sys.prefix)\"' > /answer"
    check = '[ "$(cat /answer)" = /opt/conda/envs/task ]'
    task = write(folder / "conda", {"Dockerfile": dockerfile}, solution, check)
    shutil.copytree(cache.entry("conda_packages", [], build), task / "environment/packages")
    shutil.copy(shutil.which("micromamba"), task / "environment")
    return task
