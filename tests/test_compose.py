"""Reading compose files. The right results are what `docker compose config` prints."""

import pytest

from keelvm import SandboxError
from keelvm.compose import images, reading, whole_vm


@pytest.fixture
def read(tmp_path, reader):
    def read(service, rest="", env=(), **options):
        lines = "".join(f"    {line}\n" for line in service.split("\n"))
        text = f"services:\n  a:\n    image: a\n{lines}{rest}"
        (folder / "compose.yaml").write_text(text, "utf-8-sig", newline="\r\n")
        return reading.read([folder / "compose.yaml"], folder, dict(env), **options)

    (folder := tmp_path / "task").mkdir()
    return read


def test_unquoted_values_are_as_typed(read):
    service = read("user: 33:33\nports:\n- 2222:22\nenvironment:\n  COLOR: no").services["a"]
    assert (service["user"], service["environment"]) == ("33:33", {"COLOR": "no"})
    assert (service["ports"][0]["published"], service["ports"][0]["target"]) == ("2222", 22)


def test_variables_and_their_files(read, tmp_path):
    (tmp_path / "task/.env").write_text("A=from the file\nB=overridden\n")
    (tmp_path / "task/vars").write_text("MORE=$B")
    text = 'command: ["${X:-${Y:-z}}", "${A:+b}", "$A", "$B", "$$C"]\nprivileged: ${P:-false}\n'
    text += "env_file: [{path: absent, required: false}, vars]\nmem_limit: 128m"
    service = (project := read(text, env={"B": "ours"})).services["a"]
    assert service["command"] == ["z", "b", "from the file", "ours", "$C"]
    assert (service["environment"], whole_vm.can_run(project)) == ({"MORE": "ours"}, True)
    assert whole_vm.options(service) == {"privileged": None, "memory": 128 + 192 << 20}


@pytest.mark.parametrize(
    ("service", "rest", "reason"),
    [
        ("user: a\nenviroment: {}", "", "line 5: services.a.enviroment is no key"),
        ("ports: 80", "", "line 4: .*ports must be a array"),
        ("user: [a", "", "line [345]"),
        ("user: ${U:?set it}", "", "line 4: .*set it"),
        ("depends_on: [b]", "", 'line 2: .*undefined service "b"'),
        ("gpus: all", "", "line 4: services.a.gpus is not something"),
        ("build: {context: ., ssh: [default]}", "", "line 4: services.a.build.ssh"),
        ("build: https://example.com/a.git", "", "services.a.build.context"),
        ("networks: [n]", "networks: {n: {external: true}}", "line 5: networks.n.external"),
    ],
)
def test_what_docker_or_keelvm_cannot_run_is_refused_with_its_line(read, service, rest, reason):
    with pytest.raises(SandboxError, match=f"(?s){reason}"):
        read(service, rest)


def test_another_platform_is_refused(read):
    project = read("platform: linux/aarch64")
    assert images.arch_of(project, None).name == "arm64"
    with pytest.raises(SandboxError, match=r"line 4: services\.a\.platform"):
        images.arch_of(project, "amd64")


@pytest.mark.parametrize(
    ("service", "rest"),
    [
        ("env_file: ../secret", ""),
        ("env_file: link", ""),
        ("volumes: [../secret:/s]", ""),
        ("volumes: [./link:/s]", ""),
        ("volumes: ['~/.ssh:/s']", ""),
        ("build: ..", ""),
        ("build: {dockerfile: ../secret}", ""),
        ("volumes: [/srv/data:/s]", ""),
        ("extends: {file: ../other.yaml, service: b}", ""),
        ("build: {secrets: [s]}", "secrets: {s: {file: ../secret}}"),
        ("secrets: [s]", "secrets: {s: {file: ../secret}}"),
    ],
)
def test_a_strangers_file_can_name_nothing_outside_its_folder(read, tmp_path, service, rest):
    (tmp_path / "secret").write_text("KEY=value")
    (tmp_path / "other.yaml").write_text("services: {b: {image: b}}")
    (tmp_path / "task/link").symlink_to("../secret")
    with pytest.raises(SandboxError, match=r"outside the task's folder|permission denied|Landlock"):
        read(service, rest, within=[tmp_path / "task"])


def test_an_absolute_source_is_the_vms_own_path(read, tmp_path):
    project = read("volumes: [/etc/hosts:/a, ./data:/b]", within=[tmp_path / "task"])
    assert [given[key] for _, given, key in project.copied()] == [f"{tmp_path}/task/data"]


def test_even_a_trusted_file_copies_nothing_from_outside_nor_a_builds_secret(read):
    with pytest.raises(SandboxError, match=r"line 4: services\.a\.volumes names .*outside"):
        read("volumes: ['~/.ssh:/s']")
    project = read("build: {context: .., secrets: [s]}", "secrets: {s: {file: ../key}}")
    assert list(project.copied()) == []
