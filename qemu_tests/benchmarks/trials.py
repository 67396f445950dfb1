"""How soon a compose task's trials are ready, by the times in Harbor's own results."""

import json
import os
import subprocess
from datetime import datetime
from pathlib import Path

from qemu_tests.integrations import harbor_tasks

ROOT = Path(__file__).parents[2]


def trials(report, scratch):
    subprocess.run(["make", "--silent", ".venv/harbor/ready"], cwd=ROOT, check=True)
    command = [ROOT / ".venv/harbor/bin/harbor", "run", "--yes", "--quiet", "-a", "nop"]
    command += ["--env", "keelvm.integrations.harbor:KeelvmEnvironment", "--disable-verification"]
    command += ["-k4", "-n1", "-p", harbor_tasks.database(scratch), "-o", scratch / "jobs"]
    env = os.environ | {"HARBOR_TELEMETRY": "0", "LITELLM_LOCAL_MODEL_COST_MAP": "True"}
    subprocess.run(command, env=env, check=True, stdout=subprocess.DEVNULL)
    spans = []
    for path in scratch.glob("jobs/*/*/result.json"):
        trial = json.loads(path.read_text())
        assert not trial["exception_info"]
        times = trial["environment_setup"]
        spans.append([datetime.fromisoformat(times[key]) for key in ("started_at", "finished_at")])
    first, *later = [(end - start).total_seconds() for start, end in sorted(spans)]
    samples = {"the first trial": [first], "a later one": later}
    seconds = report.add("Until an application and its database are ready", "s", samples)
    report.target("A later trial, against the first", seconds["a later one"] / first, most=0.1)
