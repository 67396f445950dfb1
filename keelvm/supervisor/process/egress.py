"""Joining the gateway to the guest. It is imported only for a sandbox that needs it."""

import sys

import anyio

from keelvm_build.images import bases
from vsock_rpc import AsyncGuest, internal
from vsock_rpc.internal import Background

from ...config import proxy, rulesets
from ...desktop import session
from ...egress.authority import Authority
from ...egress.gateway import Gateway
from ...egress.secrets.requests import placeholder
from ...home.folders import Folder
from ..protocol import (
    AllowOnce,
    GatewayRequest,
    Launch,
    NextRefusal,
    Refuse,
    SetSecrets,
    StopAsking,
    WatchSecret,
)
from . import endpoint


class Egress:
    def __init__(self, folder: Folder, launch: Launch) -> None:
        via = proxy.from_environment() if launch.config.host_proxy else None
        self._gateway = Gateway(launch.name, Authority(folder.ca_file), folder.egress_log, via)
        self._launch = launch
        self.tell_of_refusal = self._gateway.approvals.tell
        self._serving: Background | None = None
        sys.unraisablehook = lambda _: None  # A bad name in TLS makes one, and could fill our log.
        self.set_rules = self._gateway.set_rules
        self.update(launch)

    def update(self, launch: Launch) -> None:
        """Take up its name, rules and secrets. The guest learns of them by `join`."""
        self._placeholders = {name: placeholder(name) for name in launch.secrets}
        self._gateway.rename(launch.name)
        self._gateway.secrets.bind(launch.config.secrets, launch.secrets)
        self.set_rules(launch.config.allow)

    async def handle(self, request: GatewayRequest) -> object:
        approvals, secrets = self._gateway.approvals, self._gateway.secrets
        match request:
            case NextRefusal():
                return await approvals.poll(request.asker, request.wait)
            case StopAsking():
                approvals.leave(request.asker)
            case AllowOnce():
                approvals.allow_once(request.request, request.rules)
            case Refuse():
                approvals.deny(request.rule)
            case SetSecrets():
                self._launch.secrets |= request.values
                secrets.replace(request.values, request.provider)
            case WatchSecret():
                return await secrets.watch(request.secret, request.provider, request.wait)
        return None

    async def join(self, guest: AsyncGuest) -> None:
        names, ports = rulesets.names(self._gateway.rules), rulesets.ports(self._gateway.rules)
        env = {name.encode(): value.encode() for name, value in self._placeholders.items()}
        try:
            await internal.set_egress(guest, names, ports, env, self._gateway.ca.certificate)
        finally:
            self.start()  # The guest may be listening, though a later step of its own has failed.
        if self._launch.config.source == bases.DESKTOP.name:
            await session.set_placeholders(guest, self._placeholders)

    def start(self) -> None:
        self._serving = self._serving or Background(self._serve)

    async def stop(self) -> None:
        """The guest's connections queue meanwhile."""
        if self._serving:
            await self._serving.stop()
        self._serving = None

    async def _serve(self) -> None:
        async with (
            internal.without_pings(endpoint.DIRECT) as guest,
            anyio.create_task_group() as group,
        ):
            while accepted := await internal.accept_egress(guest):
                group.start_soon(self._gateway.serve, *accepted)
        self._serving = None  # The guest has no listener, until a later `join`.
