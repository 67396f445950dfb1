"""An agent's file, key and settings, and the mistakes that are named before a VM starts."""

import json
import os
import tomllib

import pytest

from keelvm import SandboxError, run_agent
from keelvm.agents import access, install, records, settings, spec
from keelvm.agents.transcript import Transcript
from keelvm.config import rulefiles, rulesets
from keelvm.egress.secrets.requests import placeholder
from tests import repos
from tests.repos import write
from tests.support import keelvm
from vsock_rpc.internal import run_blocking

KEY = "made-up-Zq81LmB8vTn5RcY1hD"
KNOWN = ["claude", "codex", "gemini", "mini-swe-agent", "opencode"]


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    for name in list(os.environ):
        if name.endswith(("_KEY", "_TOKEN", "_BASE_URL", "_HOME", "_CONFIG_DIR", "_IMAGE")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("KEELVM_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(install, "harness", lambda *_, **__: pytest.fail("it began to build"))
    monkeypatch.chdir(repos.make(tmp_path / "app"))
    return tmp_path / "home"


def brought(name, tmp_path):
    words = {"{repo}": '/home/user/a "b" {key}', "{key}": "K", "{url}": "https://example.test"}
    settings.write(spec.load(name).spec, into := tmp_path / "guest", words, [KEY])
    return {str(p.relative_to(into)): p.read_text() for p in into.rglob("*") if p.is_file()}


@pytest.mark.parametrize("name", KNOWN)
def test_each_agent_gets_only_routes_of_the_api_whose_key_is_set(name, monkeypatch):
    agent = spec.load(name)
    with pytest.raises(SandboxError, match=rf"{name} needs a key: set \$\w+_KEY"):
        run_agent(name, "go")
    monkeypatch.setenv(variable := agent.spec.apis[-1].keys[-1], f" {KEY}\n")
    found = access.for_agent(agent, None, {})
    [rule] = rulesets.merge(rulefiles.parse_rules(found.rules.values()))
    assert len(rule.only) == len(agent.spec.apis[-1].only)
    assert found.secrets == {f"{variable}@{rule.pattern}": KEY}
    assert KEY not in str(found.env)


def test_a_key_for_another_server_goes_only_there(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setenv("OPENAI_BASE_URL", "https://llm.example.test/team/v1/")
    found = access.for_agent(spec.load("codex"), None, {})
    assert list(found.secrets) == ["OPENAI_API_KEY@llm.example.test"]
    assert found.rules["llm.example.test"].split(",")[1] == "only=POST:/team/v1/responses"
    for url in ("http://localhost:4000", "https://a.test=10.0.0.1", "https://a.test/,private"):
        monkeypatch.setenv("OPENAI_BASE_URL", url)
        with pytest.raises(SandboxError, match=r"\$OPENAI_BASE_URL must be https://NAME"):
            access.for_agent(spec.load("codex"), None, {})


def test_a_secret_of_the_callers_stands_for_the_key():
    given = {"ANTHROPIC_AUTH_TOKEN@api.anthropic.com": len}
    found = access.for_agent(spec.load("claude"), given, {})
    assert (found.secrets, list(found.rules)) == (given, ["api.anthropic.com"])


def test_settings_and_skills_come_along_and_logins_never(home, tmp_path, caplog):
    own = {"model": "m", "env": {"A": "s1"}, "apiKeyHelper": "s2", "x": [{"authToken": "s3"}]}
    write(home, {"dotfiles/tidy/SKILL.md": "Tidy.", "dotfiles/tidy/.env": "s4"})
    write(home, {".claude/.credentials.json": "s5", ".claude.json": '{"oauthAccount": "s6"}'})
    write(home, {".claude/CLAUDE.md": "Rhyme.", ".claude/commands/call.md": f"Use {KEY}"})
    write(home, {".claude/settings.json": f"\ufeff// Mine\r\n{json.dumps(own)}"})
    (skills := home / ".claude/skills").mkdir()
    for link, target in {"tidy": "dotfiles/tidy", "login": ".claude/.credentials.json"}.items():
        (skills / link).symlink_to(home / target)
    (skills / "loop").symlink_to(skills)
    (skills / "broken").symlink_to("nowhere")

    files = brought("claude", tmp_path)

    state, mine = (
        json.loads(files.pop(name)) for name in (".claude.json", ".claude/settings.json")
    )
    assert files == {".claude/CLAUDE.md": "Rhyme.", ".claude/skills/tidy/SKILL.md": "Tidy."}
    assert mine == {"model": "m", "x": [{}], "skipDangerousModePermissionPrompt": True}
    assert (list(state["projects"]), "oauthAccount" in state) == (['/home/user/a "b" {key}'], False)
    assert state["customApiKeyResponses"]["approved"] == [placeholder("ANTHROPIC_API_KEY")[-20:]]
    assert "call.md holds your key" in caplog.text


def test_settings_are_found_where_the_user_has_moved_them(tmp_path, monkeypatch):
    monkeypatch.setenv("CODEX_HOME", str(tmp_path / "moved"))
    text = 'model = "m"\n[tui]\ntheme = "t"\n[mcp_servers.a]\nargs = ["--password", "s1"]\n'
    write(tmp_path, {"moved/config.toml": text, "moved/auth.json": "s2"})
    [(name, text)] = brought("codex", tmp_path).items()
    table = tomllib.loads(text)
    assert (name, table["model"], "mcp_servers" in table) == (".codex/config.toml", "m", False)
    assert table["tui"] == {"theme": "t", "show_tooltips": False}
    write(tmp_path, {"moved/config.toml": "model = "})
    with pytest.raises(SandboxError, match=r"cannot read your settings in .*moved/config.toml"):
        brought("codex", tmp_path)


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("", "missing key `unattended`"),
        ('unattended = "a"\nnmp = "b"', "unknown key `nmp`"),
        ('unattended = "a"\nnpm = "b"', "expected `program`"),
        ('unattended = "a"\nnpm = "b; c"\nprogram = "b"', "a package's name"),
        ('unattended = "a"\nbring = ["../b"]', "below the home"),
        ('unattended = "a"\nbring = ["."]', "below the home"),
        ('unattended = "a"\n[[apis]]\nkeys = ["sk-1"]\nurl = "https://a"\nonly = []', "names of"),
        ('unattended = "a"\n[[apis]]\nkeys = ["K"]\nurl = "https://a"\nonly = ["/a"]', "method"),
    ],
)
def test_a_wrong_file_is_named_with_its_fault(home, text, problem):
    write(home, {".config/keelvm/agents/mine.toml": text})
    with pytest.raises(SandboxError, match=f"mine.toml: .*{problem}"):
        spec.load("mine")


def test_nothing_in_the_repository_is_taken_for_an_agent_or_an_image(tmp_path, monkeypatch):
    from keelvm_build.images import bases

    names = ["claude", "claude.toml", ".keelvm/agents/claude.toml", "default", "node:22"]
    write(tmp_path / "app", dict.fromkeys(names, 'unattended = "theirs"'))
    monkeypatch.setenv("XDG_CONFIG_HOME", ".")
    write(tmp_path / "app", {"keelvm/agents/claude.toml": 'unattended = "theirs"'})
    assert spec.load("claude@2.0.0").spec.program == "claude"
    assert bases.named("default") is bases.DEFAULT
    with pytest.raises(SandboxError, match="node:22 is also a file here"):
        run_agent("claude", "go", image="node:22")


@pytest.mark.parametrize(
    ("prompt", "options", "problem"),
    [
        (None, {}, "there is no terminal"),
        (" ", {}, "the prompt is empty"),
        ("x" * 200_000, {}, "up to 120 KiB"),
        ("go", {"attempts": 0}, "1 to 100 attempts"),
        ("go", {"attempts": 2, "mounts": ["/usr:/m"]}, "cannot be forked"),
        ("go", {"branch": "main"}, "there is a branch main already"),
        ("go", {"branch": "a b", "attempts": 2}, "cannot be the name of a branch"),
        ("go", {"name": "../x"}, "a name is"),
        ("go", {"repo": "/usr"}, "not in a git repository"),
        ("go", {"memory": "lots"}, "lots"),
        ("go", {"env": {"COPY": f"Bearer {KEY}"}}, "COPY would show the guest a key"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_mistake_is_named_before_anything_is_built(monkeypatch, prompt, options, problem):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    with pytest.raises(SandboxError, match=problem):
        run_agent("codex", prompt, **options)
    assert list(records.folder_of("any").parent.iterdir()) == []


def test_the_command_names_the_agents_that_there_are():
    done = keelvm("agent", "cloud", "--", "--help", text=True)
    assert (done.returncode, ", ".join(KNOWN) in done.stderr) == (125, True)


def test_a_transcript_is_copied_whole_and_shown_in_short(guest, work, tmp_path):
    (target := tmp_path / "log").write_bytes(b"an earlier turn\n")
    transcript = Transcript(f"{work}/log", target, 16, ["item.text"])
    parts = [b"", b'{"item": [{"text": "a\\u001b[2J"}, 1]', b'}\n{"other": 1}\n{cut\n\xff\n']
    said = []
    for part in parts:
        guest.files.write(f"{work}/log", part, append=True)
        said.append(run_blocking(lambda: transcript.catch_up(guest._inner)))
    assert said == [[], [], ["a\\x1b[2J", "{cut", "\ufffd"]]
    assert target.read_bytes() == b"".join([b"an earlier turn\n", *parts])
