"""`e2b-code-interpreter`, unchanged."""

import base64

import e2b
import pytest
from e2b_code_interpreter import Sandbox

from keelvm_build import interpreter
from qemu_tests.e2b_api.support import SDK_WARNINGS, WAIT, serving
from qemu_tests.mirrors import server as mirrors
from qemu_tests.support import ARCH

pytestmark = [pytest.mark.huge, pytest.mark.timeout(900), SDK_WARNINGS]


@pytest.fixture(scope="module")
def box(tmp_path_factory):
    interpreter.image(ARCH)
    with (
        mirrors.serve(tmp_path_factory.mktemp("mirror")) as mirror,
        serving(f"--allow=*{mirror.route}", "--memory=1G"),
        Sandbox.create(timeout=3000, envs={"WHO": "all"}) as box,
    ):
        yield box


def test_state_output_errors_and_variables(box):
    box.run_code("import os, sys; x = 6")
    streamed = []
    done = box.run_code("print('a'); print('b', file=sys.stderr); x * 7", on_stdout=streamed.append)
    assert (done.text, done.logs.stderr, done.execution_count) == ("42", ["b\n"], 2)
    assert [message.line for message in streamed] == ["a\n"]
    error = box.run_code("def f():\n    1 / 0\nf()").error
    assert (error.name, "----> 2     1 / 0" in error.traceback) == ("ZeroDivisionError", True)
    code = "os.getenv('WHO') + ' ' + os.getcwd()"
    assert box.run_code(code, envs={"WHO": "one"}).text == "one /home/user"
    assert box.run_code(code).text == "all /home/user"
    with pytest.raises(e2b.SandboxException, match="not supported"):
        box.run_code("1", language="r")


def test_a_timeout_interrupts_and_a_dead_kernel_is_replaced(box):
    with pytest.raises(e2b.TimeoutException):
        box.run_code("kept = 1\nwhile True: pass", timeout=5)
    assert box.run_code("kept").text == "1"
    assert box.run_code("import os; os._exit(1)").error.name == "DeadKernelError"
    assert box.run_code("kept").error.name == "NameError"


def test_contexts(box):
    context = box.create_code_context(cwd="/tmp", **WAIT)
    assert box.run_code("import os; own = 1; os.getcwd()", context=context).text == "/tmp"
    assert box.run_code("own").error.name == "NameError"
    assert len(box.list_code_contexts()) == 2
    box.remove_code_context(context)
    with pytest.raises(e2b.NotFoundException):
        box.restart_code_context(context)


def test_pip_a_table_and_a_figure(box):
    assert not box.run_code("!pip install idna\nimport idna").error
    [table] = box.run_code("import pandas; pandas.DataFrame({'a': [1, 2]})").results
    assert ("<table" in table.html, table.data) == (True, {"a": [1, 2]})
    [figure] = box.run_code("import matplotlib.pyplot as plt; plt.plot([1]); plt.show()").results
    assert base64.b64decode(figure.png).startswith(b"\x89PNG")


def test_sandboxes_do_not_share_random_numbers(box):
    drawn = set()
    for _ in range(2):
        with Sandbox.create(**WAIT) as other:
            code = "import numpy, random; print(random.random(), numpy.random.random())"
            drawn.update("".join(other.run_code(code).logs.stdout).split())
    assert len(drawn) == 4
