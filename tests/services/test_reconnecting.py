"""Connections that die at any byte."""

import os
import time

import pytest

import vsock_rpc
from tests.support import eventually, noise, seq, sh


def anywhere(most):
    """Half the connections die within their first frames, where starts and replies are."""
    return lambda rng: rng.randrange(300) if rng.random() < 0.5 else rng.randrange(most)


def start_cutting(cutter, budget):
    cutter.budget = budget
    cutter.cut_all()


def test_output_is_exact_and_the_command_runs_once(cutter, shaky, guest, work):
    start_cutting(cutter, anywhere(400_000))
    result = shaky.run("echo ran >> count; seq 1000000; seq 1000 >&2", workdir=work)
    assert (result.stdout, result.stderr, result.missed) == (seq(1000000), seq(1000), 0)
    assert guest.files.read(f"{work}/count") == b"ran\n"
    assert cutter.cuts > 5


def test_a_start_that_is_cut_before_its_answer_runs_once(cutter, shaky, guest, work):
    start_cutting(cutter, lambda rng: rng.randrange(100, 700))
    for n in range(30):
        assert sh(shaky, ["sh", "-c", f"echo {n} | tee -a count"], workdir=work) == f"{n}\n"
    assert guest.files.read_text(f"{work}/count").split() == [str(n) for n in range(30)]
    assert cutter.cuts > 5


def test_stdin_arrives_exactly_once(cutter, shaky):
    start_cutting(cutter, anywhere(600_000))
    data = noise(4 << 20)
    assert shaky.run(["cat"], input=data).stdout == data
    assert cutter.cuts > 5


def test_changes_take_effect_once(cutter, shaky, guest, work):
    start_cutting(cutter, lambda rng: rng.randrange(100, 700))
    for n in range(20):
        shaky.files.mkdir(f"{work}/new", exist_ok=False)
        shaky.files.rename(f"{work}/new", f"{work}/{n}")
        shaky.files.write(f"{work}/log", f"{n}\n", append=True)
    assert guest.files.read_text(f"{work}/log").split() == [str(n) for n in range(20)]
    assert cutter.cuts > 5


def test_transfers_resume_even_from_an_iterator(cutter, shaky, work):
    start_cutting(cutter, anywhere(8 << 20))
    data = noise(20 << 20)
    pieces = (data[at : at + 99_999] for at in range(0, len(data), 99_999))
    shaky.files.write(f"{work}/big", pieces)
    assert shaky.files.read(f"{work}/big") == data
    assert cutter.cuts > 5


def test_trees_and_listings_resume(cutter, shaky, work, tmp_path):
    (source := tmp_path / "source").mkdir()
    for n in range(900):
        (source / str(n)).write_bytes(noise(1000, n))
    start_cutting(cutter, anywhere(1_500_000))
    shaky.files.upload(source, f"{work}/tree")
    start_cutting(cutter, anywhere(400_000))
    shaky.files.download(f"{work}/tree", tmp_path / "back")
    assert all((tmp_path / "back" / str(n)).read_bytes() == noise(1000, n) for n in range(900))
    start_cutting(cutter, lambda rng: 550 * (len(work) + 100))  # One batch of entries, and not all.
    before = cutter.cuts
    assert sorted(entry.name for entry in shaky.files.list(f"{work}/tree")) == sorted(
        os.listdir(source)
    )
    assert cutter.cuts > before > 2


def test_a_read_does_not_resume_into_other_content(cutter, shaky, guest, work):
    guest.files.write(f"{work}/\udcff", noise(8 << 20))
    stream = shaky.files.stream(f"{work}/\udcff")
    next(stream)
    cutter.cut_all()
    guest.files.write(f"{work}/\udcff", noise(8 << 20, seed=1))
    with pytest.raises(vsock_rpc.Conflict, match="changed"):
        list(stream)


def test_an_upload_cut_for_good_leaves_the_old_content_and_no_stray_file(cutter, guest, work):
    guest.files.write(f"{work}/f", "old")

    def pieces():
        yield bytes(5 << 20)
        start_cutting(cutter, lambda rng: 0)
        yield bytes(5 << 20)

    with vsock_rpc.connect(cutter.address, patience=2) as shaky, pytest.raises(vsock_rpc.GuestLost):
        shaky.files.write(f"{work}/f", pieces())
    assert guest.files.read(f"{work}/f") == b"old"
    assert sh(guest, ["ls", "-A", work]) == "f\n"


def test_a_quiet_job_outlasts_the_clients_patience(address):
    with vsock_rpc.connect(address, patience=2) as guest:
        assert sh(guest, "sleep 5; echo done") == "done\n"


def test_a_watch_says_that_it_has_reconnected(cutter, shaky, guest, work):
    with shaky.files.watch(work) as watch:
        cutter.cut_all()
        assert next(watch).kind == "reconnected"
        guest.files.mkdir(f"{work}/after")
        assert next(watch) == vsock_rpc.FileEvent("created", f"{work}/after", is_dir=True)


def test_a_cut_does_not_end_a_job_that_no_one_is_reading(cutter, shaky):
    job = shaky.spawn(["cat"], stdin=True)
    time.sleep(1.5)
    cutter.cut_all()
    eventually(lambda: cutter._open)  # The client has come back by itself.
    job.stdin.write("still here")
    job.stdin.close()
    assert job.wait().stdout == b"still here"
