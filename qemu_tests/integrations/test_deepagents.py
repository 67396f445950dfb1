"""LangChain's own suite for a sandbox backend."""

import pytest
from langchain_core.language_models import GenericFakeChatModel
from langchain_core.messages import AIMessage
from langchain_tests.integration_tests import SandboxIntegrationTests

from keelvm import Sandbox
from keelvm.integrations.deepagents import KeelvmSandbox

ABSOLUTE = "deepagents 0.7 gives a glob's matches as absolute paths"
FAIL_WITH_ANY_BACKEND = {
    "test_glob": ABSOLUTE,
    "test_glob_basic_pattern": ABSOLUTE,
    "test_glob_hidden_files_explicitly": ABSOLUTE,
    "test_glob_with_character_class": ABSOLUTE,
    "test_glob_with_question_mark": ABSOLUTE,
    "test_glob_with_directories": "deepagents 0.7 leaves folders out of a glob",
    "test_write_existing_file_fails": "deepagents 0.7 lets a write replace a file",
}


class TestSuite(SandboxIntegrationTests):
    @pytest.fixture(scope="class")
    @classmethod
    def sandbox(cls):
        with Sandbox.start() as box:
            yield KeelvmSandbox(box, user="user")

    @pytest.fixture(autouse=True)
    def known_failures(self, request):
        if reason := FAIL_WITH_ANY_BACKEND.get(request.node.name):
            request.applymarker(pytest.mark.xfail(reason=reason, strict=True))


def test_the_manuals_agent(snippet):
    class Scripted(GenericFakeChatModel):
        def bind_tools(self, tools, **options):
            return self

    call = {"name": "execute", "args": {"command": "echo $((6 * 7)) >&2"}, "id": "1"}
    names = {"model": Scripted(messages=iter([AIMessage("", tool_calls=[call]), "done"]))}
    exec(snippet("deepagents"), names)
    assert names["result"]["messages"][2].content.startswith("42\n")


def test_a_timeout_and_a_command_that_cannot_start():
    with Sandbox.start() as box:
        backend = KeelvmSandbox(box, timeout=1)
        assert (
            backend.execute("echo a; sleep 99").output == "a\n\nThe command was killed after 1 s."
        )
        assert backend.execute("x" * 200_000).exit_code == 126
        assert "syntax error" in backend.execute("(").output
