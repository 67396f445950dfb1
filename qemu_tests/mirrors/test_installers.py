"""The real apt, pip, npm and git install real packages through the gateway.

The guests have the default image and kernel, and the installers their stock settings. Every name
is routed to the mirror. The tests share a sandbox, and each installs something else.
"""

import shlex

import pytest

from keelvm import Sandbox
from keelvm_build.architectures import HOST
from keelvm_build.images import bases, making
from qemu_tests.mirrors import packages, server
from tests.support import keelvm

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

GIT = "git.example.test"
GIT_DAEMON = f"{GIT}:9418"
DEBIANS, ROOTS = "/usr/lib/python3/dist-packages", "/usr/local/lib/python3.13/dist-packages"


def succeed(*words, **options):
    """Run the command line, and return its standard output."""
    done = keelvm(*words, text=True, input="", timeout=800, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def last_lines(box, script, count=1, user="user"):
    done = box.run(["sh", "-ec", script], user=user, text=True)
    assert done.exit_code == 0, done.stdout + done.stderr
    return done.stdout.splitlines()[-count:]


@pytest.fixture(scope="module")
def mirror(tmp_path_factory):
    making.base_image(bases.DEFAULT)  # Here, since no test's timeout applies.
    with (
        pytest.MonkeyPatch.context() as patch,
        server.serve(tmp_path_factory.mktemp("mirror")) as mirror,
    ):
        patch.delenv("KEELVM_IMAGE")
        yield mirror


@pytest.fixture(scope="module")
def dev(mirror):
    succeed("start", "dev", "--allow", f"*{mirror.route}", "--harness", mirror.keyring)
    box = Sandbox.connect("dev")
    yield box
    box.remove()


def test_the_readmes_pip_install(mirror, pytestconfig):
    readme = (pytestconfig.rootpath / "README.md").read_text().splitlines()
    [words] = [shlex.split(line)[1:] for line in readme if line.startswith("keelvm run --allow")]
    said = succeed(*(f"*{mirror.route}" if word == "*" else word for word in words))
    assert "requests-2.32.3" in said.partition("Successfully installed")[2]


def test_apt_and_npx_install_and_the_recorded_rules_are_enough(dev, mirror, tmp_path):
    script = "apt-get update && apt-get install -y tree && npx --yes cowsay hi"
    assert "< hi >" in succeed("exec", "dev", "--", "sh", "-c", script)
    assert last_lines(dev, "tree --version")[0].startswith("tree v2")

    lines = succeed("egress", "log", "dev", "--rules").splitlines()
    names = {line.partition("#")[0].strip() for line in lines} - {"", GIT_DAEMON}
    assert names == {record.host for record in dev.egress_log() if record.upstream == "https"}
    assert packages.DOWNLOADS in names
    assert len(names) >= 3  # Also Debian's archive and npm's registry.
    # Without a route, the gateway would dial the real hosts.
    (tmp_path / "task.rules").write_text("".join(f"{name}{mirror.route}\n" for name in names))
    options = ["--allow", "@task.rules", "--harness", mirror.keyring]
    said = succeed("run", *options, "--", "apt-get", "update", cwd=tmp_path)
    assert (f"trixie/main {HOST.name} Packages" in said, "Err:" in said) == (True, False)


@pytest.mark.huge
def test_through_sudo_apt_asks_nothing_and_pip_overrides_debians_packages(dev):
    # The first brings a dependency, which apt would ask about, and the second uses debconf.
    said = last_lines(
        dev, "sudo apt-get update; sudo apt-get install python3-yaml ssl-cert 2>&1", 99
    )
    assert [line for line in said if "frontend" in line] == []
    where = "python -c 'import yaml, packaging as p; print(yaml.__path__[0]); print(p.__path__[0])'"
    assert last_lines(dev, where, 2, "root") == [f"{DEBIANS}/yaml", f"{DEBIANS}/packaging"]
    last_lines(dev, "sudo pip install pyyaml==6.0.3 packaging==24.2")
    assert last_lines(dev, where, 2, "root") == [f"{ROOTS}/yaml", f"{ROOTS}/packaging"]
    assert last_lines(dev, "dpkg --verify python3-yaml python3-packaging") == []


def test_a_user_compiles_an_extension_and_runs_what_pip_installed(dev):
    script = """pip install markupsafe charset-normalizer
        python -c 'import markupsafe._speedups as it; print(it.__file__)'
        command -v normalizer"""
    extension, program = last_lines(dev, script, 2)
    assert (extension.startswith("/home/user/.local/"), extension[-3:]) == (True, ".so")
    assert program == "/home/user/.local/bin/normalizer"


def test_npm_installs_through_sudo(dev):
    assert last_lines(dev, "sudo npm install -g semver; semver -i minor 1.2.3") == ["1.3.0"]


@pytest.mark.parametrize(("scheme", "port"), [("https", 443), ("git", 9418)])
@pytest.mark.parametrize(("user", "sudo"), [("root", ""), ("user", "sudo")])
def test_git_clones(dev, mirror, scheme, port, user, sudo):
    dev.allow(GIT_DAEMON + mirror.git_route)
    url = f"{scheme}://{GIT}{server.REPOSITORY}"
    script = f"cd $(mktemp -d); {sudo} git clone {url}; cat project/greeting"
    assert last_lines(dev, script, user=user) == ["hello from git"]
    assert (GIT, port, True) in {(r.host, r.port, r.allowed) for r in dev.egress_log()}


@pytest.mark.huge
def test_the_image_has_its_tools_and_pythons_bytecode(dev):
    tools = "cc make patch rg jq unzip xz wget rsync ssh adduser ip file"
    last_lines(dev, f"for tool in {tools}; do command -v $tool; done")
    assert last_lines(dev, "python -m venv v; ls v/bin/pip") == ["v/bin/pip"]
    # Root could write any bytecode that is missing or stale.
    script = (
        f"pip --version; find /usr/lib/python3.13 {DEBIANS}/pip -name '*.pyc' -newer /etc/pip.conf"
    )
    assert last_lines(dev, script, user="root")[0].startswith("pip ")
