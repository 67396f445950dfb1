"""A sandbox's CPUs and memory, held as one of Ray's placement groups. These calls block."""

import logging
import os
import threading
from collections.abc import Collection
from typing import Any, NamedTuple

import ray
from ray.util.placement_group import (
    PlacementGroup,
    placement_group,
    placement_group_table,
    remove_placement_group,
)

from vsock_rpc.internal import format_size

from ..errors import HostLost

log = logging.getLogger("keelvm")

_PREFIX = "keelvm-"
_POLL = 1.0


class Reservation(NamedTuple):
    group: str
    node: str


def reserve(
    resources: dict[str, float],
    nodes: Collection[str],
    given_up: threading.Event,
    *,
    lasts: bool,
    waits: bool,
    not_on: Collection[str] = (),
) -> Reservation | None:
    """On one of `nodes`, or if there are none, on any but `not_on`. None if it has given up.

    Unless it `lasts`, it ends with this driver. Unless it `waits`, it gives up after a second.
    """
    chosen = f"in({','.join(nodes)})" if nodes else f"!in({','.join(not_on)})"
    selector = [{"ray.io/node-id": chosen}] if nodes or not_on else None
    group = placement_group(
        [resources],
        name=_PREFIX + os.urandom(8).hex(),
        lifetime="detached" if lasts else None,
        bundle_label_selector=selector,
    )
    found, has_waited = None, False
    try:
        while not (found or given_up.is_set()):
            if group.wait(_POLL) and (node := _node_of(placement_group_table(group))):
                found = Reservation(group.id.hex(), node)
            if not waits:
                break
            if nodes and not (
                found or any(n["Alive"] for n in ray.nodes() if n["NodeID"] in nodes)
            ):
                raise HostLost("the node that has the sandbox has been lost")
            if not (found or has_waited):
                _warn_if_too_large(resources)
            has_waited = True
    finally:
        if not found or given_up.is_set():
            remove_placement_group(group)
    return found


def exists(group: str) -> bool:
    return str(placement_group_table(_by_id(group)).get("state", "REMOVED")) != "REMOVED"


def remove(group: str) -> None:
    remove_placement_group(_by_id(group))


def on_node(node: str) -> list[str]:
    ours = (g for g in placement_group_table().values() if g["name"].startswith(_PREFIX))
    return [group["placement_group_id"] for group in ours if _node_of(group) == node]


def _warn_if_too_large(resources: dict[str, float]) -> None:
    """It is no error, since an autoscaler may add such a node."""
    sizes = (node["Resources"] for node in ray.nodes() if node["Alive"])
    if not any(all(size.get(kind, 0) >= n for kind, n in resources.items()) for size in sizes):
        wanted = f"{resources['CPU']:g} CPUs and {format_size(int(resources['memory']))} of memory"
        log.warning("no node of the cluster has %s, so the start waits for one", wanted)


def _node_of(group: dict[str, Any]) -> str | None:
    return str(group["bundles_to_node_id"][0]) if group["state"] == "CREATED" else None


def _by_id(group: str) -> PlacementGroup:
    return PlacementGroup(ray.PlacementGroupID(bytes.fromhex(group)))
