"""Run by `sharing.py` with each version's code: it starts sandboxes when it is told to.

Each line on stdin is a request in JSON, and gets one line in answer.
"""

import json
import sys
import time

from keelvm import Sandbox

boxes = []


def start(**options):
    began = time.time()
    boxes.append(Sandbox.start(**options))
    boxes[-1].run(["true"], check=True)
    [info] = [info for info in Sandbox.list() if info.name == boxes[-1].name]
    return {"began": began, "vmm": info.vmm_pid, "folder": str(info.folder)}


def run(command, times=1):
    began = time.perf_counter()
    for _ in range(times):
        boxes[-1].run(command, check=True, max_output=0)
    return (time.perf_counter() - began) / times


def write(size):
    began = time.perf_counter()
    boxes[-1].files.write("/dev/shm/big", b"x" * size, sync=False)
    return time.perf_counter() - began


def name():
    return boxes[-1].name


def stop():
    while boxes:
        boxes.pop().stop()


try:
    for line in sys.stdin:
        verb, arguments = json.loads(line)
        print(json.dumps(globals()[verb](**arguments)), flush=True)
finally:
    stop()
