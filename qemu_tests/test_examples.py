"""The two example machines, run as their READMEs say."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from examples.desktop_box import services
from keelvm import Sandbox
from qemu_tests import manual
from qemu_tests.support import describe, systemd_image_file
from tests.support import eventually

EXAMPLES = Path(__file__).parent.with_name("examples")
pytestmark = pytest.mark.slow


def test_agent_box_stops_when_idle_and_goes_on_with_its_work():
    words = [sys.executable, EXAMPLES / "agent_box/box.py", "--idle-timeout=10"]
    with subprocess.Popen(words, stdin=-1, stdout=-1, text=True, env=manual.environment()) as agent:
        print("buy milk", file=agent.stdin, flush=True)
        eventually(lambda: (box := describe("agent-box")) and box.state == "running", 200)
        eventually(lambda: describe("agent-box").state == "stopped", 200)
        said = agent.communicate("it's $HOME\n")[0]
    assert len(re.findall(r"\[booted: init .* s, RPC .* s, harness ready .* s\]", said)) == 2
    assert "buy milk\nit's $HOME\n[scripted stand-in] The notes have 2 lines now." in said
    box = Sandbox.connect("agent-box", stopped_ok=True)
    assert [(r.status, r.secrets) for r in box.egress_log()] == [(200, ["API_KEY"])] * 4
    box.remove()


@pytest.mark.huge
def test_desktop_box_starts_with_the_last_machines_memory_and_cookies(tmp_path):
    (tmp_path / "system.sqfs").symlink_to(systemd_image_file())
    earlier = """git init -q -b main first; cd first; mkdir visits; touch visits/1.md
        echo '- [[visits/1]]: earlier' > index.md; git add .
        git -c user.name=a -c user.email=a@localhost commit -qm a
        git bundle create -q ../memory.bundle --all"""
    manual.run(earlier, tmp_path)
    with services.serve(services.Site) as port:
        browser = services.Browser(tmp_path / "profile", site := f"http://127.0.0.1:{port}")
        try:
            assert browser.browse(None, site)["text"] == "Visit 1"
            for url in ("file:///etc/hostname", f"{site}1", f"{site}@localhost/"):
                with pytest.raises(ValueError, match="only to"):
                    browser.browse(None, url)
        finally:
            browser.close()

    manual.run(f"python {EXAMPLES}/desktop_box/box.py --no-desktop --state .", tmp_path)
    manual.run("git clone -q memory.bundle after", tmp_path)
    index = (tmp_path / "after/index.md").read_text()
    assert index == "- [[visits/1]]: earlier\n- [[visits/2]]: Visit 2\n"
