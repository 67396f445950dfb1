"""Tunnels. Every server here is one that the test has started, on loopback."""

import http.client
import socket
import socketserver
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from tests.support import eventually, noise, sh

# It answers only after the end of its input, which takes a half-close that passes through.
REVERSER = """
import socket, sys
family, where = getattr(socket, sys.argv[1]), sys.argv[2]
server = socket.create_server(where if where[0] == "/" else (where, 0), family=family)
print(where if where[0] == "/" else server.getsockname()[1], flush=True)
while True:
    with server.accept()[0] as peer:
        peer.sendall(peer.makefile("rb").read()[::-1])
"""


@pytest.fixture
def python(guest):
    return "python3" if "init" in guest.info().capabilities else sys.executable


def start_reverser(guest, python, family="AF_INET", where="127.0.0.1"):
    target = next(guest.spawn([python, "-c", REVERSER, family, where]).lines())
    return int(target) if target.isdigit() else target


def ask(port, data):
    with socket.create_connection(("127.0.0.1", port), timeout=60) as sock:
        sock.sendall(data)
        sock.shutdown(socket.SHUT_WR)
        with sock.makefile("rb") as file:
            return file.read()


@pytest.fixture
def host_server():
    class Upper(socketserver.StreamRequestHandler):
        def handle(self):
            self.wfile.write(self.rfile.read().upper())

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Upper) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server.server_address
        server.shutdown()


def test_a_host_port_leads_to_a_guest_port_with_half_close(guest, python):
    with guest.forward(start_reverser(guest, python)) as forward:
        data = noise(3 << 20)
        assert ask(forward.port, data) == data[::-1]
        with ThreadPoolExecutor(20) as pool:
            answers = pool.map(lambda n: ask(forward.port, b"%d ab" % n), range(20))
            assert list(answers) == [(b"%d ab" % n)[::-1] for n in range(20)]
        with socket.socket() as probe:
            probe.bind(("127.0.0.2", forward.port))  # Free, so only loopback's first is bound.
    with pytest.raises(ConnectionRefusedError):
        ask(forward.port, b"")


def test_a_stream_can_be_opened_to_a_unix_socket(guest, python, sockets):
    guest.files.mkdir(sockets)
    with guest.open_tunnel(start_reverser(guest, python, "AF_UNIX", f"{sockets}/r")) as tunnel:
        tunnel.send(b"abc")
        tunnel.send_eof()
        assert [tunnel.receive(2), tunnel.receive(), tunnel.receive()] == [b"cb", b"a", b""]


def test_pythons_http_server_can_be_reached(guest, python, work):
    guest.files.write(f"{work}/page", noise(1 << 20))
    server = guest.spawn([python, "-um", "http.server", "-b", "127.0.0.1", "0"], workdir=work)
    with guest.forward(int(next(server.lines()).split()[5])) as forward:
        with closing(http.client.HTTPConnection("127.0.0.1", forward.port)) as client:
            client.request("GET", "/page")
            assert client.getresponse().read() == noise(1 << 20)


def test_nothing_listening_is_a_refusal_and_not_an_empty_answer(guest, host_server, work):
    with pytest.raises(FileNotFoundError):
        guest.open_tunnel("/no/such/socket")
    with guest.reverse(host_server) as reverse:
        pass
    with pytest.raises(ConnectionRefusedError, match=f"localhost:{reverse.port}"):
        guest.open_tunnel(reverse.port)
    with (
        guest.forward("/no/such/socket") as forward,
        pytest.raises(OSError, match=r"reset|not conn|Broken"),
    ):
        ask(forward.port, b"")


def test_a_guest_port_leads_to_the_one_host_address(guest, python, host_server):
    client = (
        "import socket, sys; s = socket.create_connection(('127.0.0.1', int(sys.argv[1])));"
        "s.sendall(b'x' * 999999); s.shutdown(1); print(s.makefile().read().count('X'))"
    )
    with guest.reverse(host_server) as reverse:
        assert sh(guest, [python, "-c", client, str(reverse.port)]) == "999999\n"
        with pytest.raises(OSError, match="in use"):
            guest.reverse(host_server, reverse.port)


def test_a_cut_resets_open_tunnels_and_forwards_keep_listening(cutter, shaky, host_server):
    with shaky.reverse(host_server) as reverse, shaky.forward(reverse.port) as forward:
        with shaky.open_tunnel(reverse.port) as tunnel:
            cutter.cut_all()
            with pytest.raises(ConnectionResetError):
                tunnel.receive()

        def there_and_back():
            try:
                return ask(forward.port, b"again")
            except OSError:  # The guest may yet hand one connection to the dead accept.
                return None

        assert eventually(there_and_back) == b"AGAIN"


def test_a_reset_never_arrives_as_a_clean_end(guest, python):
    server = """if True:
        import socket, struct
        server = socket.create_server(("127.0.0.1", 0))
        print(server.getsockname()[1], flush=True)
        while True:
            with server.accept()[0] as peer:
                if peer.recv(1) == b"?":
                    peer.send(b"!")
                    try:
                        print(peer.recv(1), flush=True)
                    except OSError as error:
                        print(type(error).__name__, flush=True)
                peer.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    """
    lines = guest.spawn([python, "-c", server]).lines()
    port = int(next(lines))
    for _ in range(10):
        with guest.open_tunnel(port) as tunnel:
            tunnel.send(bytes(1 << 20))
            with pytest.raises(ConnectionError):
                tunnel.receive()
    with pytest.raises(KeyError), guest.open_tunnel(port) as tunnel:  # noqa: PT012
        tunnel.send(b"?")
        assert tunnel.receive() == b"!"
        raise KeyError
    assert next(lines) == "ConnectionResetError"
