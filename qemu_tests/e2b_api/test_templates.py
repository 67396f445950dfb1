"""Templates, built through E2B's SDK."""

import e2b
import pytest
from e2b import Sandbox, Template, wait_for_port

from keelvm_build.images import bases, making
from qemu_tests.e2b_api.support import SDK_WARNINGS, WAIT, say, serving
from tests.support import eventually

pytestmark = [pytest.mark.timeout(1800), SDK_WARNINGS]


@pytest.fixture(scope="module", autouse=True)
def server():
    making.base_image(bases.DEFAULT)  # Here, since no test's timeout applies.
    with serving() as server:
        yield server


def minimal():
    return Template().from_image("minimal")


@pytest.mark.slow
def test_a_start_command_is_running_in_each_sandbox_and_tags_lead_to_builds(server):
    start = "echo $RANDOM$RANDOM > mark; exec python3 -m http.server --bind 127.0.0.1 8000"
    built = Template.build(minimal().set_start_cmd(start, wait_for_port(8000)), "Site:v1")
    assert [Template.exists(name) for name in ("site", "site:v1", "other")] == [True, True, False]
    with pytest.raises(e2b.SandboxException, match="tag 'default' does not exist"):
        Sandbox.create("site")
    assert Template.assign_tags("site:v1", ["default", "old"]).build_id == built.build_id
    Template.remove_tags("site", "old")
    assert {tag.tag for tag in Template.get_tags("site")} == {"v1", "default"}
    assert [info.names for info in Template.list().next_items()] == [["site"]]
    assert Template.get_info(built.template_id).default_build.build_id == built.build_id

    def mark(template, **options):
        with Sandbox.create(template, **options, **WAIT) as box:
            answer = server.call("GET", "/mark", headers={"host": box.get_host(8000)})
            return int(answer.text)

    first = mark("site")
    assert mark(f"site:{built.build_id}") == first
    assert mark("site", memory_mb=600) != first  # Its memory does not fit, so it has booted.
    assert [Template.delete("site"), Template.delete("site")] == [True, False]


@pytest.mark.slow
def test_failures_are_named_and_a_restart_ends_what_was_building(server):
    with pytest.raises(e2b.BuildException, match="start command exited with code 3: bad"):
        Template.build(minimal().set_start_cmd("echo bad; exit 3", wait_for_port(1)), "bad")
    assert not Template.exists("bad")
    never = minimal().set_ready_cmd("false")
    building = Template.build_in_background(never, "bad")
    with pytest.raises(e2b.BuildException, match=r"^409"):
        Template.build_in_background(never, "bad")
    server.stop("kill")
    server.start()
    status = Template.get_build_status(building)
    assert (status.status, "server stopped" in status.reason.message) == ("error", True)
    building = Template.build_in_background(never, "bad")
    eventually(lambda: Template.get_build_status(building).log_entries)
    assert Template.delete("bad")


@pytest.mark.huge
def test_steps_run_as_at_e2b_and_are_cached(tmp_path):
    (tmp_path / "src/deep").mkdir(parents=True)
    for name in ("src/a.txt", "src/b.md", "src/deep/c.txt"):
        (tmp_path / name).write_text(name)
    (tmp_path / "run $x").write_text("echo ran")
    awkward = 'a "b" \\ $(c) <<END'

    def build(last):
        template = (
            Template(file_context_path=tmp_path)
            .from_base_image()
            .copy("run $x", "bin/run", mode=0o755)
            .run_cmd("cat > where <<END\n$(id -un) $PWD\nEND")
            .set_envs({"PATH": "/home/user/bin:$PATH", "AWKWARD": awkward, "TWO": "1\n2"})
            .set_user("other")
            .set_workdir("app")
            .copy("src/**/*.txt", "texts")
            .run_cmd("chmod 755 /home/user", user="root")
            .run_cmd(last)
        )
        lines = []
        Template.build(template, "steps", on_build_logs=lambda entry: lines.append(entry.message))
        return lines

    with pytest.raises(e2b.BuildException, match=r"(?s)step 8/8, RUN echo last.*last words"):
        build("echo last 'words'; exit 1")
    lines = build("run > ran")
    assert lines[lines.index("[7/8] RUN chmod 755 /home/user") + 1] == "CACHED"
    with Sandbox.create("steps", **WAIT) as box:
        script = (
            'id -un; pwd; cat ran ~user/where; find . -user other -type f | sort; echo "$AWKWARD"'
        )
        assert say(box, script).splitlines() == [
            *("other", "/app", "ran", "user /home/user"),
            *("./ran", "./texts/a.txt", "./texts/deep/c.txt", awkward),
        ]
        assert say(box, r"tr '\0' '\n' < /proc/$$/environ | grep -A1 ^TWO") == "TWO=1\n2\n"
