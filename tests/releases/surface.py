"""A script that prints, as JSON, the public surface of whichever version it imports.

Each part has `facts`, which are sentences such as "keelvm.Sandbox.stop(force) defaults to False",
and `required`, which has the arguments that each function or command cannot do without. A later
version may add facts and drop requirements, and not the reverse.

It must run on every release, so it knows no module's path but `keelvm.cli`. A type that is not
exported goes by the call that returns it, and may be renamed.

Usage: surface.py ADDRESS FOLDER, with a plain service's address and an empty folder.
"""

import dataclasses
import dis
import inspect
import json
import os
import re
import socket
import sys
import typing
from contextlib import suppress
from itertools import pairwise, product
from pathlib import Path
from unittest import mock

import anyio
import click
import msgspec
import uvicorn
from click.testing import CliRunner

import keelvm
import vsock_rpc
from keelvm.cli import cli

EXPORTED = {
    f"{package.__name__}.{name}": getattr(package, name)
    for package in (keelvm, vsock_rpc)
    for name in package.__all__
}
PROTOCOLS = {"__enter__", "__exit__", "__iter__", "__next__"}
ASYNC_PROTOCOLS = {"__aenter__", "__aexit__", "__aiter__", "__anext__"}
Parameter = inspect.Parameter


class Part:
    def __init__(self):
        self.facts = set()
        self.required = {}

    def add(self, fact, holds=True):
        if holds:
            self.facts.add(fact)


def is_ours(kind):
    return isinstance(kind, type) and kind.__module__.split(".")[0] in ("keelvm", "vsock_rpc")


def is_record(kind):
    return dataclasses.is_dataclass(kind) or issubclass(kind, msgspec.Struct | tuple)


def arguments(function):
    """As (name, kind, is required, default), with a `**options` replaced by its keys."""
    for parameter in inspect.signature(function).parameters.values():
        hint = parameter.annotation
        if parameter.kind is Parameter.VAR_KEYWORD and isinstance(hint, str):
            hint = eval(hint, inspect.unwrap(function).__globals__)
        if parameter.kind is Parameter.VAR_KEYWORD and typing.get_origin(hint) is typing.Unpack:
            [options] = typing.get_args(hint)
            for key in options.__required_keys__ | options.__optional_keys__:
                yield key, Parameter.KEYWORD_ONLY, key in options.__required_keys__, Parameter.empty
        elif parameter.name != "self":
            is_variadic = parameter.kind in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
            is_required = parameter.default is Parameter.empty and not is_variadic
            yield parameter.name, parameter.kind, is_required, parameter.default


def describe_function(part, path, function):
    part.add(f"{path} is not a coroutine function", not inspect.iscoroutinefunction(function))
    part.required[path] = []
    for position, (name, kind, is_required, default) in enumerate(arguments(function), 1):
        if kind is Parameter.VAR_POSITIONAL:
            part.add(f"{path} takes any number of arguments from position {position}")
        if kind in (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD):
            part.add(f"{path}({name}) is argument {position}")
        if kind in (Parameter.KEYWORD_ONLY, Parameter.POSITIONAL_OR_KEYWORD):
            part.add(f"{path}({name}) can be given by keyword")
        part.add(f"{path}({name}) defaults to {default!r}", default is not Parameter.empty)
        if is_required:
            part.required[path].append(name)


def members(kind):
    """The names that a class of ours declares, or that its `__init__` sets."""
    names = set()
    for base in filter(is_ours, kind.__mro__):
        names |= {*vars(base), *inspect.get_annotations(base)}
        if inspect.isfunction(init := vars(base).get("__init__")):
            names |= {
                step.argval
                for before, step in pairwise(dis.get_instructions(init))
                if step.opname == "STORE_ATTR" and before.argrepr.endswith("self")
            }
    names |= {name for name in PROTOCOLS | ASYNC_PROTOCOLS if hasattr(kind, name)}
    return {name for name in names if name[0] != "_" or name in PROTOCOLS | ASYNC_PROTOCOLS}


def describe_class(part, path, kind, only=None):
    for base in kind.__mro__[1:]:
        is_known = base in EXPORTED.values() or base.__module__.startswith(("builtins", "anyio"))
        part.add(f"{path} is a kind of {base.__name__}", is_known)
    for name in members(kind) if only is None else members(kind) & only:
        member = getattr(kind, name, None)
        is_method = inspect.isroutine(member)
        part.add(f"{path}.{name} is {'a method' if is_method else 'an attribute'}")
        if is_method and name[0] != "_":
            is_static = isinstance(inspect.getattr_static(kind, name), classmethod | staticmethod)
            part.add(f"{path}.{name} can be called on the class", is_static)
            describe_function(part, f"{path}.{name}", member)
    # Only records and errors are for users to construct.
    if is_record(kind):
        describe_record(part, path, kind)
    elif issubclass(kind, Exception) and inspect.isfunction(kind.__init__):
        describe_function(part, path, kind)


def describe_record(part, path, kind):
    if kind in EXPORTED.values():
        describe_function(part, path, kind)
    if issubclass(kind, tuple):
        part.add(f"{path} unpacks into {len(kind._fields)} values")
    for name, hint in typing.get_type_hints(kind).items():
        for inner in classes_in(hint):
            describe_class(part, f"{path}.{name}", inner)


def classes_in(hint):
    inside = [kind for argument in typing.get_args(hint) for kind in classes_in(argument)]
    return [hint] if is_ours(hint) else inside


def calls(guest, job, folder, port):
    """One of each call that returns a handle or a stream."""
    return {
        "Guest.files": lambda: guest.files,
        "Guest.spawn()": lambda: guest.spawn("true"),
        "Guest.attach()": lambda: guest.attach(job.id),
        "Guest.logs()": lambda: guest.logs(job.id),
        "Guest.open_tunnel()": lambda: guest.open_tunnel(port),
        "Guest.forward()": lambda: guest.forward(port),
        "Guest.reverse()": lambda: guest.reverse(("127.0.0.1", port)),
        "Job.stdin": lambda: job.stdin,
        "Job.chunks()": job.chunks,
        "Job.lines()": job.lines,
        "Files.stream()": lambda: guest.files.stream(__file__),
        "Files.list()": lambda: guest.files.list(folder),
        "Files.glob()": lambda: guest.files.glob(f"{folder}/*"),
        "Files.watch()": lambda: guest.files.watch(folder),
    }


def returned_types(address, folder, port):
    with vsock_rpc.connect(address) as guest:
        found = calls(guest, guest.spawn("true"), folder, port)
        return {path: type(call()) for path, call in found.items()}


async def returned_async_types(address, folder, port):
    types = {}
    async with vsock_rpc.connect_async(address) as guest:
        for path, call in calls(guest, await guest.spawn("true"), folder, port).items():
            value = call()
            types[path] = type(await value if inspect.isawaitable(value) else value)
    return types


def python_api(address, folder):
    part = Part()
    for path, value in EXPORTED.items():
        part.add(f"{path} is exported")
        if isinstance(value, type):
            describe_class(part, path, value)
        elif inspect.isroutine(value):
            describe_function(part, path, value)
    with socket.create_server(("127.0.0.1", 0)) as server:
        where = address, folder, server.getsockname()[1]
        blocking, twins = returned_types(*where), anyio.run(returned_async_types, *where)
    for path, kind in blocking.items():
        describe_class(part, f"vsock_rpc.{path}", kind)
        # The async classes also have members that only the client's own modules use.
        public = members(kind) | ASYNC_PROTOCOLS | {"aclose"}
        describe_class(part, f"vsock_rpc.Async{path}", twins[path], public)
    return part


def describe_parameter(part, path, parameter):
    info = parameter.to_info_dict()
    is_flag = info.get("is_flag") or info.get("count")
    part.add(f"{path} takes {'no value' if is_flag else f'nargs={parameter.nargs}'}")
    part.add(f"{path} can be repeated", parameter.multiple)
    part.add(f"{path} defaults to {info['default']}", info["default"] not in (None, False, ()))
    part.add(f"{path} is read from ${parameter.envvar}", parameter.envvar)
    for choice in info["type"].get("choices", ()):
        part.add(f"{path} can be {choice}")


def describe_command(part, path, command, parent=None):
    context = command.context_class(command, parent, **command.context_settings)
    part.add(f"{path} is a command")
    part.add(f"{path} passes on flags after its arguments", not context.allow_interspersed_args)
    part.required[path] = []
    position = 0
    for parameter in command.get_params(context):
        if isinstance(parameter, click.Argument):
            names = [f"ARGUMENT{(position := position + 1)}"]
        else:
            names = [*parameter.opts, *parameter.secondary_opts]
        for name in names:
            describe_parameter(part, f"{path} {name}", parameter)
        for short, long in product(parameter.opts, repeat=2):
            part.add(f"{path} {short} is short for {long}", len(short) == 2 < len(long))
        if parameter.required:
            part.required[path].append(names[0])
    if isinstance(command, click.Group):
        for name in command.list_commands(context):
            describe_command(part, f"{path} {name}", command.get_command(context, name), context)


def command_line():
    describe_command(part := Part(), "keelvm", cli)
    return part


def toml_keys(file, tables, *command):
    """The error for an unknown key lists the known ones."""
    part = Part()
    for table in tables:
        file.write_text(f"{table}no_such_key = 1")
        result = CliRunner().invoke(cli, list(map(str, command)))
        said = f"{result.output}\n{result.exception}"
        known = re.search(r"no_such_key.*one of (.*)", said)
        assert known, f"found no list of keys in: {said}"
        for key in re.findall(r"\w+", known[1]):
            part.add(f"{table}{key} is a key")
    return part


def describe_routes(part, routes, prefix=""):
    for route in routes:
        path = prefix + re.sub(r"\{\w+", "{", route.path)
        describe_routes(part, getattr(route, "routes", ()), path)
        for method in getattr(route, "methods", None) or ():
            part.add(f"{method} {path} is a route")


def e2b_routes():
    """`keelvm serve` is run until it hands its application to uvicorn, which is before any VM."""
    with mock.patch.object(uvicorn, "Config", side_effect=InterruptedError) as config:
        with suppress(InterruptedError):
            cli.main(["serve", "--port", "0"], standalone_mode=False)
    describe_routes(part := Part(), config.call_args.args[0].routes)
    return part


def main(address, folder):
    os.environ["KEELVM_HOME"] = f"{folder}/home"
    config, manifest = Path(folder, "config.toml"), Path(folder, "harness.toml")
    build = "build", "harness", folder, "-o", f"{folder}.sqfs"
    parts = {
        "python": python_api(address, folder),
        "commands": command_line(),
        "config": toml_keys(config, [""], "start", "unused", "--config", config),
        "harness": toml_keys(manifest, ["", "ready."], *build),
        "routes": e2b_routes(),
    }
    print(json.dumps({name: vars(part) for name, part in parts.items()}, default=sorted, indent=1))


if __name__ == "__main__":
    main(*sys.argv[1:])
