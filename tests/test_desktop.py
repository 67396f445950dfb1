"""The desktop's keys, and its client and viewer against a VNC server that the test plays."""

import io
import socket
import struct
import threading
from unittest import mock

import httpx
import pytest
from PIL import Image
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from keelvm import DesktopError
from keelvm.blocking import Desktop
from keelvm.desktop import keys, session, viewer
from keelvm.desktop.calls import AsyncDesktop
from vsock_rpc.internal import run_blocking

CTRL, SHIFT = 0xFFE3, 0xFFE1


def greeting(width=2, height=1, name=0):
    return b"RFB 003.008\n\1\1\0\0\0\0" + struct.pack(">HH16xI", width, height, name)


def update(*area, encoding=0):
    return struct.pack(">BxHHHHHi", 0, 1, *area, encoding)


@pytest.fixture
def answers(sockets, monkeypatch):
    """What the server says to each client in turn, before it stops sending."""
    monkeypatch.setattr(session, "FOLDER", str(sockets))
    monkeypatch.setattr(session, "catch_up", mock.AsyncMock())
    queued = []

    def serve():
        while queued:
            with listener.accept()[0] as client:
                client.sendall(queued.pop(0))
                client.shutdown(socket.SHUT_WR)
                while client.recv(4096):
                    pass

    def say(*texts):
        queued.extend(texts)
        threading.Thread(target=serve, daemon=True).start()

    with socket.create_server(f"{sockets}/vnc", family=socket.AF_UNIX) as listener:
        yield say


@pytest.fixture
def desktop(guest):
    yield Desktop(inner := AsyncDesktop(guest._inner, "<b>"))
    run_blocking(inner._close)


@pytest.mark.parametrize(
    ("text", "keysyms"),
    [
        ("Ctrl+L", [CTRL, ord("l")]),
        ("ctrl + shift + t", [CTRL, SHIFT, ord("T")]),
        ("shift+1", [SHIFT, ord("!")]),
        ("ctrl++", [CTRL, ord("+")]),
        ("+", [ord("+")]),
        ("A", [ord("A")]),
        ("Page_Down", [0xFF56]),
        ("F12", [0xFFC9]),
    ],
)
def test_combinations(text, keysyms):
    assert keys.for_combination(text) == keysyms


@pytest.mark.parametrize("text", ["", "ctrl+", "hyper+a", "ctrl a"])
def test_what_is_no_key_is_refused(text):
    with pytest.raises(ValueError, match="is no key"):
        keys.for_combination(text)


def test_text():
    assert keys.for_text("é\r\n東") == [0xE9, 0xFF0D, 0x1006771]
    with pytest.raises(ValueError, match="cannot be typed"):
        keys.for_text("a\x1b")


def test_a_screenshot_is_taken_again_after_a_lost_connection_and_a_click_is_not(desktop, answers):
    answers(greeting(), greeting() + update(0, 0, 2, 1) + b"\1\2\3\0\4\5\6\0", greeting())
    assert Image.open(io.BytesIO(desktop.screenshot())).tobytes() == b"\3\2\1\6\5\4"
    with pytest.raises(ConnectionResetError):
        desktop.click(1, 0)


@pytest.mark.parametrize(
    "said",
    [
        greeting(60_000, 60_000),
        greeting(name=2**32 - 1),
        greeting() + update(0, 0, 60_000, 60_000),
        greeting() + update(0, 0, 1, 1, encoding=7),
        greeting() + b"\3\0\0\0\xff\xff\xff\xff",
    ],
)
def test_a_server_that_lies_is_refused(desktop, answers, said):
    answers(said)
    with pytest.raises(DesktopError, match="cannot be used"):
        desktop.screenshot()


def test_the_viewer_gives_nothing_without_its_secret(desktop, answers, monkeypatch, tmp_path):
    monkeypatch.setattr(viewer.cache, "entry", lambda *_: tmp_path)  # With no noVNC.
    answers(greeting(), b"from the guest")
    url = desktop.view_url()
    wrong = f"{url[:-2]}/"
    assert "<title>&lt;b&gt;</title>" in httpx.get(url, trust_env=False).text
    for refused in (wrong, f"{wrong}viewer.js", f"{url}%2e%2e/viewer.py"):
        assert httpx.get(refused, trust_env=False).status_code == 404
    for name in ("vnc", "devtools"):
        with pytest.raises(InvalidStatus), connect(f"ws{wrong[4:]}{name}", proxy=None):
            pass
    with connect(f"ws{url[4:]}vnc", proxy=None) as websocket:
        assert websocket.recv(60) == b"from the guest"
