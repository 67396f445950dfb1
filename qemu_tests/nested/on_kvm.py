"""Run by test_nested.py, where KVM works."""

import json
from pathlib import Path

import pytest

from keelvm import CannotRestore, Sandbox
from qemu_tests.support import describe
from tests.support import noise


def test_by_default_memory_is_restored_under_kvm_and_needs_its_cpus_features(busybox_image):
    with Sandbox.start("kvm", image=busybox_image, memory="256M", warm=True) as box:
        assert (describe("kvm").vmm, describe("kvm").accel) == ("qemu", "kvm")
        box.files.write("/dev/shm/kept", kept := noise(1 << 20))
        box.pause()
        record = Path(describe("kvm").folder, "paused/snapshot.json")
        saved = json.loads(text := record.read_text())
        assert "sse2" in saved["machine"]["cpu_features"]
        saved["machine"]["cpu_features"].append("avx1024")
        record.write_text(json.dumps(saved))
        with pytest.raises(CannotRestore, match="avx1024"):
            box.resume()
        record.write_text(text)
        box.resume()
        assert box.files.read("/dev/shm/kept") == kept
        box.remove()
