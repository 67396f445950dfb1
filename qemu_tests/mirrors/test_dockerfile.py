"""Dockerfiles in real VMs, against a registry and mirrors on loopback."""

import pytest

from keelvm import Sandbox, SandboxError, build_image
from keelvm.home import images as named
from keelvm_build import buildkit
from keelvm_build.images import bases, making, stacking
from qemu_tests.mirrors import server
from qemu_tests.support import ARCH, sandbox_folders
from tests import images
from tests.support import sh

pytestmark = pytest.mark.timeout(1800)

SMALL = """ARG BASE
FROM --platform=$BUILDPLATFORM $BASE
ARG TARGETPLATFORM
COPY . /app/
RUN <<END
echo "$GREETING $TARGETPLATFORM" > /made && busybox rm /bin/cat
END
USER 7
WORKDIR /app
HEALTHCHECK CMD ["busybox", "test", "-e", "/dev/shm/up"]
CMD echo "$WORD" > /dev/shm/up && sleep 1000
"""
INSTALLS = """FROM default AS wheels
RUN pip install --target /wheels requests
FROM minimal
COPY keyring.gpg /usr/share/keyrings/debian-archive-keyring.gpg
COPY --from=wheels /etc/apt/sources.list.d/debian.sources /etc/apt/sources.list.d/
RUN rm -f /etc/apt/sources.list && apt-get update && apt-get install -y tree
COPY --from=wheels /wheels /wheels
ENV PYTHONPATH=/wheels
USER user
WORKDIR /home/user
"""


@pytest.fixture(scope="module", autouse=True)
def builder():
    making.base_image(bases.BUILDER, ARCH)  # Here, since no test's timeout applies.
    buildkit.harness(ARCH)


@pytest.fixture
def busybox(tmp_path):
    """A reference to an image in a registry, which sets GREETING."""
    source = server.busybox_layout(tmp_path, "--config.env=GREETING=hello")
    with images.registry(images.registry_program(), tmp_path) as address:
        images.push(source, reference := f"{address}/busybox:1")
        yield reference


@pytest.mark.slow
def test_a_small_build_runs_with_its_defaults_and_is_not_repeated(busybox, tmp_path):
    (context := tmp_path / "context").mkdir()
    for name, text in {"Dockerfile": SMALL, "kept": "", ".env": "", ".dockerignore": ".*"}.items():
        (context / name).write_text(text, "utf-8-sig", newline="\r\n")
    said, before = [], sandbox_folders()
    options = {"name": "small", "build_args": {"BASE": busybox}, "on_output": said.append}
    with pytest.raises(SandboxError, match="private address"):
        build_image(context, **options)
    options["registries"] = [busybox.partition("/")[0]]
    assert build_image(context, allow=[], **options) == "small"
    assert (b"STEP 2/3, line 5: RUN" in b"".join(said), sandbox_folders()) == (True, before)
    said.clear()
    build_image(context, allow=[], output=tmp_path / "again.sqfs", **options)
    assert (said, (tmp_path / "again.sqfs").exists()) == ([], True)

    service = {"run_entrypoint": True, "harness_env": {"entrypoint": {"WORD": "up"}}, "wait": True}
    with Sandbox.start(image="small", warm=False, **service) as box:
        script = "busybox id -u; busybox ls -A . /bin; busybox cat /made /dev/shm/up"
        assert box.run(script, text=True).stdout.split() == [
            *("7", ".:", "Dockerfile", "kept", "/bin:", "busybox", "sh", "sleep"),
            *("hello", f"linux/{ARCH.name}", "up"),
        ]


CASES = r"""ARG BASE
FROM $BASE AS Builder
RUN ["/bin/busybox", "--install", "-s", "/bin"]
RUN mkdir -p /etc; echo user:x:7:8::/home/user:/bin/sh > /etc/passwd
FROM builder
RUN cat >/a.py << 'EOF'
from pathlib import Path
EOF
ARG V=1.2
COPY <<EOF /f
s='$V' e=\$V
EOF
COPY --link --chmod=+x script /linked/
COPY --parents deep/*/file /parents/
RUN --mount=type=secret,id=key --mount=type=secret,id=key,env=KEY --mount=type=cache,target=/c \
    --mount=source=script,target=/bound cat /run/secrets/key; echo; echo $KEY | wc -c > /length; \
    echo once >> /c/count; cp /bound /from-mount
RUN --mount=type=cache,target=/c cp /c/count /count
USER user
WORKDIR /home/user/last
"""


@pytest.mark.slow
def test_a_dockerfile_builds_as_under_docker_and_its_secret_is_in_no_log(busybox, tmp_path):
    (context := tmp_path / "context").mkdir()
    (context / "deep/a").mkdir(parents=True)
    for name, text in {"Dockerfile": CASES, "script": "text", "deep/a/file": "deep"}.items():
        (context / name).write_text(text)
    said = []

    def build(key):
        options = {"build_args": {"BASE": busybox}, "registries": [busybox.partition("/")[0]]}
        options |= {"secrets": {"key": key}, "allow": [], "on_output": said.append}
        return build_image(context, name="cases", **options)

    build("the-first-value")
    (context / "Dockerfile").write_text(
        CASES + "USER 0\nRUN --mount=type=secret,id=key cp /run/secrets/key /\n"
    )
    with pytest.raises(SandboxError, match=r"(?s)line 22: RUN.*left the secret 'key' in a file"):
        build("the-second-value")
    (context / "Dockerfile").write_text(CASES)
    build("the-second-value")
    assert (b"-value" in b"".join(said), b"".join(said).count(b"****\n")) == (False, 2)
    with Sandbox.start(image="cases") as box:
        script = "cat /a.py /f /length /count /parents/deep/a/file /from-mount; echo"
        assert sh(box, f"{script}; stat -c '%u %a' . /linked/script").splitlines() == [
            *("from pathlib import Path", "s='1.2' e=$V", "17", "once", "once", "deeptext"),
            *("7 755", "0 755"),
        ]


@pytest.mark.slow
def test_folders_share_the_steps_that_are_the_same_and_no_other(busybox, tmp_path):
    def build(folder, last, **options):
        (context := tmp_path / folder).mkdir()
        (context / "common").write_text("same")
        (context / "own").write_text(folder)
        random = "RUN busybox head -c 1000000 /dev/urandom > /random"
        (context / "Dockerfile").write_text(f"FROM {busybox}\nCOPY common /\n{random}\n{last}")
        options = {"allow": [], "registries": [busybox.partition("/")[0]], **options}
        return stacking.layers_of(named.find(build_image(context, name=folder, **options)))

    first, second = build("first", "COPY own /"), build("second", "RUN echo > /b")
    assert (len(first), first[:3], first[3] == second[3]) == (4, second[:3], False)
    assert build("third", "") == first[:3]
    assert build("routed", "", allow=["example.test=127.0.0.1:9"])[2] != first[2]


@pytest.mark.huge
def test_installs_go_through_the_gateway_and_a_changed_last_line_reuses_the_rest(tmp_path):
    making.base_image(bases.DEFAULT)
    (context := tmp_path / "context").mkdir()
    (context / "keyring.gpg").write_bytes(
        (server.packages.apt_repository() / "key.gpg").read_bytes()
    )
    said = []

    def build(last_line):
        said.clear()
        (context / "Dockerfile").write_text(INSTALLS + last_line)
        return build_image(context, name="app", allow=[f"*{mirror.route}"], on_output=said.append)

    with server.serve(tmp_path) as mirror:
        reason = r"(?s)failed at .*line 11: RUN echo last.*last words.*refused example.test"
        with pytest.raises(SandboxError, match=reason):
            build("RUN echo last 'words'; curl https://example.test:8443")
        build("RUN curl --fail --silent https://example.test/simple/requests/ > index")
    assert b"".join(said).count(b"CACHED") == 6
    with Sandbox.start(image="app") as box:
        script = "whoami; pwd; tree --version; python3 -c 'import requests'; grep requests index"
        done = box.run(["sh", "-ec", script], text=True, check=True)
        assert done.stdout.startswith("user\n/home/user\ntree v2")
        assert "CERT" not in box.run("env", text=True).stdout
        bundle = "etc/ssl/certs/ca-certificates.crt"
        original = images.tool("unsquashfs", "-cat", making.base_image(bases.MINIMAL), bundle)
        assert box.files.read(f"/{bundle}") == original


SYSTEM_BUNDLE = """FROM minimal
RUN sudo curl -fsS https://example.test/simple/requests/ > /sudo
RUN rm /etc/ssl/certs/* && sed -i '20,$d' /etc/ca-certificates.conf
RUN update-ca-certificates && env -i curl -fsS https://example.test/simple/requests/ > /anew
"""


@pytest.mark.huge
def test_a_step_has_the_ca_in_the_systems_bundle_and_its_layer_has_not(tmp_path):
    (context := tmp_path / "context").mkdir()
    (context / "Dockerfile").write_text(SYSTEM_BUNDLE)
    with server.serve(tmp_path) as mirror:
        build_image(context, name="bundled", allow=[f"*{mirror.route}"])
    with Sandbox.start(image="bundled") as box:
        assert all(b"requests" in box.files.read(path) for path in ("/sudo", "/anew"))
        roots = box.run("cat /etc/ssl/certs/*.pem | sort").stdout
        assert box.run("sort /etc/ssl/certs/ca-certificates.crt").stdout == roots
        assert not list(box.files.list("/etc/ca-certificates/update.d"))


@pytest.mark.huge
def test_add_takes_a_repository_and_a_url(tmp_path):
    (context := tmp_path / "context").mkdir()
    sources = {f"{server.REPOSITORY}#main": "/project", "/simple/requests/": "/index"}
    lines = [f"ADD https://example.test{path} {target}" for path, target in sources.items()]
    (context / "Dockerfile").write_text("\n".join(["FROM minimal", *lines]))
    with server.serve(tmp_path) as mirror:
        build_image(context, name="added", allow=[f"*{mirror.route}"])
    with Sandbox.start(image="added") as box:
        assert sh(box, "ls -A /project; cat /project/*") == "greeting\nhello from git\n"
        assert b"requests" in box.files.read("/index")
