"""keelvm's own API in a thread of the test's process, which can be stopped and started again."""

import threading
from contextlib import contextmanager
from unittest import mock

import anyio
import trustme
from starlette.applications import Starlette
from uvicorn.protocols.http.h11_impl import H11Protocol

from keelvm.home import subfolder
from keelvm.hosts.local import LocalHost
from keelvm.server import admission, listening
from keelvm.server.native import routes, wire
from keelvm.server.native.policy import Permissions
from vsock_rpc.internal import helper_tasks

KEY = "the-key"


def certificate(folder, *names):
    """Returns the server's file and its CA's."""
    authority, pem, ca = trustme.CA(), folder / "server.pem", folder / "server-ca.pem"
    authority.issue_cert("127.0.0.1", *names).private_key_and_cert_chain_pem.write_to_path(pem)
    authority.cert_pem.write_to_path(ca)
    return pem, ca


class Server:
    def __init__(self, pem, limit, permissions):
        self.place = listening.Place("127.0.0.1", 0, pem)
        self._limit, self._permissions = limit, permissions

    def start(self):
        listener, ready = listening.listen(self.place), threading.Event()
        self.place = self.place._replace(port=listener.getsockname()[1])
        self.url = listening.url(listener, self.place).replace("//", f"//{KEY}@")

        async def serve():
            async with helper_tasks() as group:
                door = admission.Admission(host := LocalHost(), self._limit)
                api = routes.Api(host, self._permissions, door, subfolder("serve"), group)
                app = Starlette(routes=[*routes.monitoring(host, KEY), *api.routes(KEY)])
                protocol = wire.protocol_class(H11Protocol, KEY, api.verbs.find)
                self._http = listening.server_for(app, self.place, protocol)
                ready.set()
                with listener:
                    await self._http.serve([listener])

        self._thread = threading.Thread(target=anyio.run, args=[serve], daemon=True)
        self._thread.start()
        assert ready.wait(60)

    def stop(self):
        self._http.should_exit = True
        self._thread.join(60)


@contextmanager
def serving(pem=None, limit=100, **permissions):
    with mock.patch.object(admission, "SPARE_DISK", 0):  # A fake host's home may be in memory.
        (server := Server(pem, limit, Permissions(**permissions))).start()
        try:
            yield server
        finally:
            server.stop()
