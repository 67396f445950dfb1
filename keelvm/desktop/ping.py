"""Runs in the guest. For each line on stdin, it prints one when the focused program has caught up.

A program answers the window manager's ping only after all the events that came before it.
"""

import sys
import time

from Xlib import X, display, error
from Xlib.protocol.event import ClientMessage

server = display.Display()
root = server.screen().root
root.change_attributes(event_mask=X.SubstructureNotifyMask)
PING, PROTOCOLS, ACTIVE = map(
    server.intern_atom, ("_NET_WM_PING", "WM_PROTOCOLS", "_NET_ACTIVE_WINDOW")
)


def ping(stamp: int) -> bool:
    """False if the window takes no ping, or has gone."""
    window = server.create_resource_object("window", root.get_full_property(ACTIVE, 0).value[0])
    window.change_attributes(event_mask=X.StructureNotifyMask)
    if PING not in window.get_wm_protocols():
        return False
    words = [PING, stamp, window.id, 0, 0]
    window.send_event(ClientMessage(window=window, client_type=PROTOCOLS, data=(32, words)))
    while True:
        event = server.next_event()
        if event.type == X.ClientMessage and [*event.data[1][:2]] == words[:2]:
            return True
        if event.type == X.DestroyNotify and event.window == window:
            return False


for number, _ in enumerate(sys.stdin, 1):
    try:
        has_answered = ping(number)
    except error.BadWindow:
        has_answered = False
    time.sleep(0 if has_answered else 0.5)
    print(flush=True)
