"""What each program imports and does without. Under emulation, imports are half of a boot."""

# Every name in it is an empty class, so any real use of one fails.
HOLLOW = """
def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)
    return type(name, (), {})
"""
# The real ones would load OpenSSL and other libraries, and run the root's ldconfig to find one.
ALWAYS = {
    "ssl": HOLLOW,
    "ctypes": HOLLOW,
    "ctypes.util": "def find_library(name): return None",
    **dict.fromkeys(["_hashlib", "_uuid", "bz2", "lzma"], "raise ImportError"),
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
    **dict.fromkeys(["attr._version_info", "decimal"], HOLLOW),
    "attr.validators": "def instance_of(kind): return None",
    "logging": _LOGGING,
    "platform": "def python_implementation(): return 'CPython'",
    "sortedcontainers": "SortedDict = dict",  # For trio's test helpers.
    "uuid": "class UUID: pass\nclass SafeUUID: unknown = None",
}
STAND_INS = {
    "initd.boot.init": _FOR_TRIO,
    "initd.__main__": _FOR_TRIO
    | {"gettext": "gettext = str\nngettext = lambda one, many, n: many"},
    "initd.boot.nic": {"pyroute2": ""},  # The package would import all of itself.
}
# Kept as bytecode, and run when a name in them is first used.
DEFERRED = {
    "initd.boot.init": [
        *("ast", "idna", "ipaddress", "shutil", "token", "tokenize", "tomllib", "traceback"),
        *("initd.files.transfers.export", "initd.boot.systemd"),
    ],
}
