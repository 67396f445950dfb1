"""Runs in the guest beside the X server, and tells the host when programs have read their input.

Its argument is the session's folder. A client of the socket `helper` there sends `w` to wait for
the window manager, or `p` for the focused program too. The answer is `.`, or `!` if that hangs.
"""

import os
import select
import socket
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from typing import Any

from Xlib import X, display, error
from Xlib.protocol.event import ClientMessage

MANAGER_TIMEOUT, PROGRAM_TIMEOUT = 20, 120

server = display.Display()
root = server.screen().root
own = root.create_window(0, 0, 1, 1, 0, 0, event_mask=X.PropertyChangeMask)
atom = server.get_atom
stamps = count(1)


def wait_for(is_answer: Callable[[Any], bool], timeout: float) -> bool:
    deadline = time.monotonic() + timeout
    while (left := deadline - time.monotonic()) > 0:
        if not server.pending_events():
            select.select([server], [], [], left)
        elif is_answer(server.next_event()):
            return True
    return False


def wait_for_manager() -> None:
    """The window manager holds each click back until it has moved the focus.

    Meanwhile keys would overtake the click, and a move would change where the button goes up.
    """
    kind = atom("_NET_REQUEST_FRAME_EXTENTS")  # It answers this after all that came before.
    for _ in range(3):  # As many as a triple click has.
        message = ClientMessage(window=own, client_type=kind, data=(32, [0] * 5))
        root.send_event(message, event_mask=X.SubstructureRedirectMask)
        if not wait_for(lambda event: event.type == X.PropertyNotify, MANAGER_TIMEOUT):
            return


def wait_for_program() -> bool:
    """Ping the focused program, which answers only after all the events that came before."""

    def is_answer(event: Any) -> bool:
        if event.type == X.ClientMessage:
            return [*event.data[1][:2]] == words[:2]
        return bool(event.type == X.DestroyNotify and event.window == window)

    active = root.get_full_property(atom("_NET_ACTIVE_WINDOW"), X.AnyPropertyType)
    window = server.create_resource_object("window", active.value[0] if active else 0)
    words = [atom("_NET_WM_PING"), next(stamps), window.id, 0, 0]
    for watched, mask in ((window, X.StructureNotifyMask), (root, X.SubstructureNotifyMask)):
        watched.change_attributes(event_mask=mask)
    with suppress(error.BadWindow):
        if words[0] in window.get_wm_protocols():
            kind = atom("WM_PROTOCOLS")
            window.send_event(ClientMessage(window=window, client_type=kind, data=(32, words)))
            return wait_for(is_answer, PROGRAM_TIMEOUT)
    time.sleep(0.5)  # It takes no ping.
    return True


def stay_connected() -> None:
    """With no client, the VNC server would go on drawing the pointer over an old background."""
    with socket.socket(socket.AF_UNIX) as client:
        client.connect("vnc")
        client.sendall(b"RFB 003.008\n\1\1")
        while client.recv(4096):
            pass
    os._exit(0)


os.chdir(sys.argv[1])
threading.Thread(target=stay_connected, daemon=True).start()
with socket.create_server("helper", family=socket.AF_UNIX) as listener:
    while True:
        with suppress(OSError), listener.accept()[0] as connection:
            request = connection.recv(1)
            wait_for_manager()
            connection.sendall(b"." if request != b"p" or wait_for_program() else b"!")
