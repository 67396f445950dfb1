"""The cluster's nodes, and calls on their actors."""

import threading
import time
from contextlib import suppress
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ..errors import HostLost
from ..hosts.remote.host import RemoteHost
from .node import Node

NAMESPACE = "keelvm"

_FRESH = 1.0  # Seconds for which the list of nodes is trusted.
_AT_ONCE = 64


class Members:
    """Its calls block."""

    def __init__(self) -> None:
        self._actors: dict[str, Any] = {}
        self._hosts: dict[str, RemoteHost] = {}
        self._architectures: dict[str, str] = {}
        self._alive: tuple[float, list[str]] = -_FRESH, []
        self._lock = threading.Lock()

    def alive(self) -> list[str]:
        """Their ids. A node that has no CPUs for Ray, as a head often has not, is left out."""
        if time.monotonic() - self._alive[0] > _FRESH:
            nodes = [n["NodeID"] for n in ray.nodes() if n["Alive"] and n["Resources"].get("CPU")]
            self._alive = time.monotonic(), nodes
        return self._alive[1]

    def unsuited(self, arch: str) -> list[str]:
        """The nodes of another architecture. If all are, none is: then one has to emulate it."""
        nodes, known = self.alive(), self._architectures
        known |= self._ask([node for node in nodes if node not in known], "arch", ())
        others = [node for node in nodes if known.get(node) != arch]
        return others if len(others) < len(nodes) else []

    def call(self, node: str, method: str, *arguments: object) -> Any:
        """Raises `HostLost` if the node has gone, and otherwise what its method raises."""
        return self._result(self._submit(node, method, arguments))

    def tell(self, node: str, method: str, *arguments: object) -> None:
        """This does not wait, once the node has been called."""
        self._submit(node, method, arguments)

    def ask_all(self, method: str, *arguments: object) -> dict[str, Any]:
        """Call every node. Returns the answers that came, by their nodes."""
        return self._ask(self.alive(), method, arguments)

    def host(self, node: str) -> RemoteHost:
        if node not in self._hosts:
            self._hosts[node] = RemoteHost(self.call(node, "server"))
        return self._hosts[node]

    def _ask(self, nodes: list[str], method: str, arguments: tuple[object, ...]) -> dict[str, Any]:
        asked = {node: self._submit(node, method, arguments) for node in nodes}
        answers = {}
        for node, pending in asked.items():
            with suppress(HostLost):
                answers[node] = self._result(pending)
        return answers

    def _submit(self, node: str, method: str, arguments: tuple[object, ...]) -> Any:
        with self._lock:
            if node not in self._actors:
                self._actors[node] = (
                    ray.remote(Node)
                    .options(
                        name=f"node-{node}",
                        namespace=NAMESPACE,
                        lifetime="detached",
                        get_if_exists=True,
                        num_cpus=0,
                        max_restarts=-1,
                        max_task_retries=-1,
                        max_concurrency=_AT_ONCE,
                        scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False),
                    )
                    .remote()
                )
        return getattr(self._actors[node], method).remote(*arguments)

    def _result(self, pending: Any) -> Any:
        try:
            return ray.get(pending)
        except RayTaskError as error:
            raise error.cause from None
        except RayError as error:
            raise HostLost(f"a node has been lost: {type(error).__name__}") from None
