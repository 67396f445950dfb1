"""`keelvm df`, `prune` by kinds, and the size limit. No VM is booted."""

import json
import os

import pytest

from keelvm import SandboxError
from keelvm.home import images, prune, subfolder, warm
from keelvm_build import cache, store
from keelvm_build.images import stacking
from tests.images import entry, make_layered, tool
from tests.support import keelvm, noise

MIB = 1 << 20


@pytest.fixture(autouse=True)
def empty_folders(tmp_path, monkeypatch):
    monkeypatch.setenv("KEELVM_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("KEELVM_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def family(tmp_path):
    """Four images of 1 MiB each on a base of 4 MiB. The first was used longest ago."""
    base = [entry("base", noise(4 * MIB))]
    made = [make_layered(tmp_path, [base, [entry("own", noise(MIB, n))]]) for n in "abcd"]
    for age, digest in enumerate(made):
        for one in (digest, *store.layers(digest)):
            os.utime(store.folder() / ".uses" / one, (age + 1, age + 1))
    return made


def present(family):
    return [store.has(digest) for digest in family]


def df():
    return {row.pop("kind"): row for row in json.loads(keelvm("df", "--json").stdout)}


def warm_guest(name, image):
    (path := subfolder("warm") / name).mkdir()
    (path / "memory").write_bytes(noise(MIB))
    for digest in (image, *store.layers(image)):
        store.link(digest, path / digest)
    return path


def test_df_adds_up_to_du_and_says_what_a_prune_frees(family, tmp_path):
    def du():
        done = tool("du", "-scB1", tmp_path / "home", tmp_path / "cache")
        return int(done.splitlines()[-1].split()[0])

    images.add("kept", family[0])
    warm_guest("guest", family[1])
    for age in (1, 2):
        part = cache.entry("kernel", [str(age)], lambda into: (into / "f").write_bytes(noise(MIB)))
        os.utime(part, (age, age))
    (subfolder("e2b") / "upload").write_bytes(noise(MIB))
    rows = df()
    assert sum(row["size"] for row in rows.values()) == du()
    rounded = {
        k: [round(r[f] / MIB) for f in ("size", "shared", "freeable")] for k, r in rows.items()
    }
    assert rounded == {kind: [0, 0, 0] for kind in ("snapshots", "sandboxes")} | {
        "images": [8, 4, 3],
        "warm": [1, 0, 1],
        "parts": [2, 0, 1],
        "other": [1, 0, 0],
    }
    assert (rows["images"]["count"], b"total" in keelvm("df").stdout) == (4, True)
    before, said = du(), keelvm("prune", "--dry-run").stderr
    assert du() == before
    assert keelvm("prune").stderr.split()[2:4] == said.replace(b",", b"").split()[3:5]
    assert before - du() == pytest.approx(sum(row["freeable"] for row in rows.values()), abs=8192)


def test_a_prune_takes_only_the_kinds_that_it_is_given(family):
    guest = warm_guest("guest", family[0])
    assert keelvm("prune", "images", "parts").returncode == 0
    assert (present(family), guest.exists()) == ([True, False, False, False], True)
    assert keelvm("prune", "warm").returncode == 0
    assert (store.has(family[0]), guest.exists()) == (True, False)
    assert b"'sandboxes' is not one of" in keelvm("prune", "sandboxes").stderr


def test_removing_an_image_frees_its_own_layer_and_nothing_else(family):
    for name, digest in zip("ab", family[:2], strict=True):
        images.add(name, digest)
    images.add("also-b", family[1])
    stacking.make_harness(store.layers(family[0]))
    assert keelvm("images", "rm", "a", "b").stderr.startswith(b"keelvm: freed 1.0")
    assert (present(family), len(store.every())) == ([False, True, True, True], 7)


def test_the_least_recently_used_go_first_and_none_that_is_in_use(family, tmp_path, monkeypatch):
    store.use(family[0])
    monkeypatch.setenv("KEELVM_CACHE_LIMIT", "6.5M")
    prune.keep_limit()
    assert (present(family), len(store.every())) == ([True, False, False, True], 5)

    monkeypatch.setenv("KEELVM_CACHE_LIMIT", "0")
    store.link(family[0], tmp_path / "as a sandbox has it")
    with store.using():
        store.use(family[3])
        prune.keep_limit()
        assert present(family) == [True, False, False, True]
    prune.keep_limit()
    assert (present(family), len(store.every())) == ([True, False, False, False], 3)

    monkeypatch.setenv("KEELVM_CACHE_LIMIT", "lots")
    with pytest.raises(SandboxError, match="KEELVM_CACHE_LIMIT: 'lots' is not a size"):
        prune.keep_limit()


def test_an_image_goes_with_the_warm_guest_that_has_kept_it(family, monkeypatch):
    os.utime(warm_guest("old", family[3]), (4, 4))
    os.utime(recent := warm_guest("recent", family[0]), (9, 9))
    monkeypatch.setenv("KEELVM_CACHE_LIMIT", "6.5M")
    prune.keep_limit()
    assert (present(family), warm.every()) == ([True, False, False, False], [recent])
