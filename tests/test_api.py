"""What editors, type checkers and `help()` see of the public API."""

import inspect
import re
import subprocess
import sys
import typing
from pathlib import Path

import pytest

import keelvm
import vsock_rpc
from vsock_rpc.wire import frames, harnesses, jobs

PACKAGES = [keelvm, vsock_rpc]
EXPORTS = {name: getattr(package, name) for package in PACKAGES for name in package.__all__}
PAIRS = [
    (getattr(package, name.removeprefix("Async")), getattr(package, name))
    for package in PACKAGES
    for name in package.__all__
    if name.startswith("Async")
]


def is_ours(thing):
    return (getattr(thing, "__module__", None) or "").partition(".")[0] in ("keelvm", "vsock_rpc")


def methods(cls):
    """The public methods and properties that we wrote, as functions."""
    members = {name: getattr(value, "fget", value) for name, value in inspect.getmembers(cls)}
    return {
        name: value
        for name, value in members.items()
        if not name.startswith("_") and inspect.isroutine(value) and is_ours(value)
    }


def classes_in(annotation):
    if isinstance(found := typing.get_origin(annotation) or annotation, type):
        yield found
    for argument in typing.get_args(annotation):
        yield from classes_in(argument)


@pytest.mark.parametrize(("blocking", "original"), PAIRS, ids=lambda cls: cls.__name__)
def test_a_blocking_class_has_the_signatures_and_docstrings_of_its_async_one(blocking, original):
    ours, theirs = methods(blocking), methods(original)
    if "aclose" in theirs:
        theirs["close"] = theirs.pop("aclose")
    assert ours.keys() == theirs.keys()
    for name, method in ours.items():
        assert not inspect.iscoroutinefunction(method)
        signatures = [inspect.signature(m).parameters.values() for m in (method, theirs[name])]
        assert list(signatures[0]) == list(signatures[1])
        assert len(typing.get_overloads(method)) == len(typing.get_overloads(theirs[name]))
        doc, async_doc = (inspect.getdoc(m) or "" for m in (method, theirs[name]))
        if is_about_async := re.compile(r"(?i)async|await|aclose").search(async_doc):
            assert is_about_async[0] not in doc
        else:
            assert doc == async_doc


@pytest.mark.parametrize("name", EXPORTS)
def test_each_export_and_each_of_its_methods_is_documented(name):
    thing = EXPORTS[name]
    assert thing.__doc__
    assert not thing.__doc__.startswith(f"{name}(")  # As dataclasses and named tuples make up.
    assert [name for name, method in methods(thing).items() if not inspect.getdoc(method)] == []


def test_each_type_that_is_returned_or_held_in_a_field_is_exported():
    annotations = []
    for thing in EXPORTS.values():
        functions = [thing]
        if isinstance(thing, type):
            functions = methods(thing).values()
            if not typing.is_typeddict(thing):  # Those are arguments.
                fields = typing.get_type_hints(thing)
                annotations += [kind for name, kind in fields.items() if not name.startswith("_")]
        annotations += [typing.get_type_hints(function)["return"] for function in functions]
    found = {cls for annotation in annotations for cls in classes_in(annotation) if is_ours(cls)}
    assert {vsock_rpc.Usage, vsock_rpc.AsyncTunnel} < found
    assert found - set(EXPORTS.values()) == set()


def test_a_type_checker_sees_the_right_types():
    sample = Path(__file__).with_name("typing_sample.py")
    argv = [sys.executable, "-m", "mypy", sample]
    done = subprocess.run(argv, cwd=sample.parents[1], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_a_value_from_a_newer_guest_is_not_refused_for_its_literal_type():
    def decode(fields, kind):
        return frames.decode(frames.encode(frames.Kind.REPLY, fields)[5:], kind)

    assert decode({"kind": "new", "exit_code": 0, "wall_time": 0}, jobs.Outcome).kind == "new"
    assert decode({"name": "a", "state": "new"}, harnesses.ServiceInfo).state == "new"


@pytest.mark.parametrize("package", ["keelvm", "vsock_rpc"])
def test_dir_and_the_version_do_not_load_the_client(package):
    program = f"""
import sys, {package} as package
assert {{*package.__all__, "__version__"}} <= set(dir(package))
assert package.__version__[0].isdigit()
assert "vsock_rpc.client" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_reprs_name_the_class_and_what_it_stands_for(guest, address, work):
    assert repr(guest) == f"<Guest {address}>"
    assert repr(guest._inner) == f"<AsyncGuest {address}>"
    assert repr(guest.files) == f"<Files of {address}>"
    job = guest.spawn(["true"])
    assert repr(job) == f"<Job {job.id!r}, pid {job.pid}>"
    assert repr(job.stdin) == f"<Stdin of job {job.id!r}>"
    assert repr(job.chunks()) == "<Stream open>"
    with guest.files.watch(work) as watch:
        assert repr(watch) == f"<Watch {work!r}>"
    with guest.forward(f"{work}/s") as forward, guest.open_tunnel(forward.port) as tunnel:
        route = f"from host port {forward.port} to '{work}/s' in the guest"
        assert repr(forward) == f"<Forward {route}>"
        assert repr(tunnel) == f"<Tunnel to port {forward.port}>"


@pytest.mark.parametrize("text", [False, True])
def test_the_repr_of_a_result_has_only_the_ends_of_long_output(guest, text):
    shown = repr(guest.run("echo first; seq 100000; echo last; echo oops >&2; exit 3", text=text))
    assert shown.startswith("Result(exit_code=3, outcome='exited', ")
    assert all(word in shown for word in ("first", "last", "oops", " more)"))
    assert len(shown) < 1000
