"""A script that fills KEELVM_HOME with a release's code, and prints as JSON what it lists then.

It must run on every release, so it uses only what the first one made public.

Usage: store.py OPTIONS, where that is JSON for `Sandbox.start`.
"""

import json
import sys

import msgspec

from keelvm import Sandbox

FILL_DISK = """
mkdir -p /data/folder; cd /data; hostname > name; seq 100000 > folder/numbers
ln -s folder/numbers link; chmod 640 name; chown 12:34 name; rm /bin/sleep
wget -qO- https://api.example.test/hello
"""
# The word that it reads first is then nowhere but in its memory.
KEEPER = 'read word; echo listening; while read line; do echo "$line $word"; done'


def start(name, options):
    box = Sandbox.start(name, warm=True, wait=True, **options)
    box.run(["sh", "-ec", FILL_DISK], check=True)
    job = box.spawn(KEEPER, stdin=True, detach=True, id="keeper")
    job.stdin.write("remembered\n")
    assert next(job.lines()) == "listening"
    return box


def main(options):
    boxes = {name: start(name, options) for name in ("stopped", "paused", "running")}
    boxes["stopped"].stop()
    boxes["paused"].pause()
    boxes["running"].snapshot("saved")
    listed = {
        "sandboxes": {info.name: info for info in Sandbox.list()},
        "snapshots": {info.name: info for info in Sandbox.list_snapshots()},
        "egress": {name: box.egress_log() for name, box in boxes.items()},
    }
    for box in boxes.values():
        box.close()
    print(msgspec.json.encode(listed).decode())


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
