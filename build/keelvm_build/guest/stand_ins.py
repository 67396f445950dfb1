"""What each program imports and does without. Under emulation, imports are half of a boot.

A stand-in is source code that takes a module's place. A hollow one has every name, and each fails
when it is used: see hollow.py. A partial one has just what a library needs of it. The build fails
if our own code uses a name from either kind, or if a module listed here is never imported.
"""

HOLLOW = "import hollow; __getattr__ = hollow.module_getattr(__name__)"
# The real ones would load OpenSSL and other libraries, and run the root's ldconfig to find one.
ALWAYS = {
    "ssl": HOLLOW,
    "ctypes": HOLLOW,
    "ctypes.util": "def find_library(name): return None",
    **dict.fromkeys(["_uuid", "bz2", "lzma"], "raise ImportError"),
}
_UNUSED_OF_TRIO = """
    _channel _dtls _file_io _path _ssl _subprocess _unix_pipes _core._mock_clock
    _core._unbounded_queue _highlevel_open_tcp_listeners _highlevel_open_tcp_stream
    _highlevel_open_unix_stream _highlevel_serve_listeners _highlevel_socket _highlevel_ssl_helpers
"""
# trio logs only the failure of a generator that it cleans up.
_LOGGING = """
import sys

class getLogger(str):
    def exception(self, message, *args):
        print(self, message % args, repr(sys.exception()), file=sys.stderr)
"""
_FOR_TRIO = {
    **{f"trio.{name}": HOLLOW for name in _UNUSED_OF_TRIO.split()},
    "attr._version_info": HOLLOW,
    "attr.validators": "def instance_of(kind): return None",
    "logging": _LOGGING,
    "platform": "def python_implementation(): return 'CPython'",
    "sortedcontainers": "SortedDict = dict",  # For trio's test helpers.
    # msgspec compares the types that it meets with these, and no message of ours has one.
    "decimal": "class Decimal: pass",
    "uuid": "class UUID: pass\nclass SafeUUID: unknown = None",
}
_UNUSED_BY_PYROUTE2 = """
    shutil subprocess pyroute2.iproute.ipmock pyroute2.netlink.rtnl.tcmsg
    pyroute2.netlink.rtnl.ifinfmsg.tuntap pyroute2.statsd
"""
_FOR_PYROUTE2 = {
    **dict.fromkeys(_UNUSED_BY_PYROUTE2.split(), HOLLOW),
    "pyroute2": "",  # The package would import all of itself.
    "multiprocessing": "Pipe = Queue = None\nclass Process: pass",
    "unittest": "class mock: Mock = object",
}
STAND_INS = {
    "initd.boot.init": _FOR_TRIO,
    "initd.__main__": _FOR_TRIO
    | {"gettext": "gettext = str\nngettext = lambda one, many, n: many"},
    "initd.boot.nic": _FOR_PYROUTE2,
}
# Kept as bytecode, and run when a name in them is first used.
DEFERRED = {
    "initd.boot.init": [
        *("ast", "idna", "ipaddress", "shutil", "token", "tokenize", "tomllib", "traceback"),
        *("initd.files.transfers.export", "initd.boot.systemd"),
    ],
}
