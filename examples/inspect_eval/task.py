"""Twenty small tasks in a shell, with a scripted model that gets every fifth one wrong."""

from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.model import ModelOutput, ModelUsage, get_model
from inspect_ai.scorer import CORRECT, INCORRECT, Score, accuracy, scorer
from inspect_ai.solver import generate, use_tools
from inspect_ai.tool import bash
from inspect_ai.util import sandbox


def scripted(messages, tools, tool_choice, config):
    if messages[-1].role == "tool":
        output = ModelOutput.from_content("mockllm", "Done.")
    else:
        lines = "-n +2" if messages[-1].text.endswith("!") else "-n +1"
        command = f"tail {lines} numbers | awk '{{ n += $1 }} END {{ print n }}' >> sum"
        output = ModelOutput.for_tool_call("mockllm", "bash", {"command": command})
    output.usage = ModelUsage()  # Or Inspect would download a tokenizer to count it.
    return output


@scorer(metrics=[accuracy()])
def sum_in_file():
    async def score(state, target):
        answer = (await sandbox().read_file("sum")).strip()
        return Score(value=CORRECT if answer == target.text else INCORRECT, answer=answer)

    return score


@task
def sums():
    samples = [
        Sample(
            input="Write the sum of the file `numbers` to the file `sum`" + "!."[n % 5 > 0],
            files={"numbers": f"{n}\n{n * n}\n"},
            target=str(n + n * n),
        )
        for n in range(1, 21)
    ]
    model = get_model("mockllm/model", custom_outputs=scripted)
    solver = [use_tools(bash()), generate()]
    return Task(samples, solver=solver, scorer=sum_in_file(), model=model, sandbox="keelvm")
