"""What `/metrics` shows, in Prometheus's format."""

from collections import Counter as Tally

import prometheus_client
from prometheus_client import Counter, Gauge, Histogram
from starlette.responses import Response

from ..hosts.base import Host

_STATES = ("starting", "running", "stopping", "paused", "stopped")
_SECONDS = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)

CALLS = Counter("keelvm_calls", "Lifecycle calls of keelvm's own API.", ["call", "status"])
STARTS = Histogram("keelvm_start_seconds", "Starts and resumes, of either API.", buckets=_SECONDS)
REFUSED = Counter("keelvm_refused_starts", "Starts for which the host had no room.")
WIRES = Gauge("keelvm_wire_connections", "Open connections from clients to guests.")
_SANDBOXES = Gauge("keelvm_sandboxes", "Sandboxes, by their state.", ["state"])


async def page(host: Host) -> Response:
    counts = Tally[str](info.state for info in await host.list({}))
    for state in _STATES:
        _SANDBOXES.labels(state).set(counts[state])
    kind = {"content-type": prometheus_client.CONTENT_TYPE_LATEST}
    return Response(prometheus_client.generate_latest(), headers=kind)
