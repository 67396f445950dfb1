"""Sandboxes and their use of resources, as the API shows them."""

import datetime
import re
import time
from collections.abc import Callable, Sequence
from typing import TypeVar
from urllib.parse import parse_qsl, unquote

from starlette.requests import Request
from starlette.responses import Response

from ..errors import ApiError
from .http import web
from .http.web import Json
from .session import Session
from .stored import Lease

T = TypeVar("T")

ENVD_VERSION = "0.6.4"  # The SDK decides from this which features to use.
_PAGE = 100


def access(request: Request, lease: Lease) -> Json:
    tokens = {"envdAccessToken": lease.token, "trafficAccessToken": lease.traffic_token}
    return _identity(lease) | tokens | {"domain": request.state.domain}


def detail(session: Session) -> Json:
    lease, config = session.lease, session.info
    if not config:
        raise ApiError(404, f"The sandbox {lease.id} was not found")
    return _identity(lease) | {
        "startedAt": as_datetime(lease.started),
        "endAt": as_datetime(lease.ends),
        "cpuCount": config.cpus,
        "memoryMB": config.memory >> 20,
        "diskSizeMB": config.disk_size >> 20,
        "state": _state(session),
        "metadata": lease.metadata,
        "allowInternetAccess": bool(config.allow) or config.net != "none",
        "lifecycle": {
            "autoResume": lease.auto_resume,
            "onTimeout": "pause" if lease.auto_pause else "kill",
        },
        "pausedRetentionSeconds": None,
        "expiresAt": None,
        **({"network": lease.network} if lease.network else {}),
    }


def matching(request: Request, sessions: Sequence[Session]) -> list[Session]:
    query = request.query_params
    # The SDK quotes each key and value, and then the whole.
    wanted = {unquote(k): unquote(v) for k, v in parse_qsl(query.get("metadata", ""), True)}
    states = ",".join(query.getlist("state") or ["running,paused"]).split(",")
    try:
        after = datetime.datetime.fromisoformat(query.get("startedAfter", "1970-01-01T00:00Z"))
    except ValueError as error:
        raise ApiError(400, f"startedAfter: {error}") from None
    return [
        session
        for session in sessions
        if session.is_listed
        and wanted.items() <= session.lease.metadata.items()
        and _is_of(session.lease.template, query.get("template"))
        and as_datetime(session.lease.started).timestamp() >= after.timestamp()
        and _state(session) in states
    ]


def page(
    request: Request,
    items: Sequence[T],
    key: Callable[[T], tuple[float, str]],
    show: Callable[[T], Json],
) -> Response:
    """One page of a listing.

    The next page's token is the last item's sort key, so items that are added or removed between
    requests do not shift the pages.
    """
    query, backwards = request.query_params, request.query_params.get("order") != "asc"
    limit = web.number(query.get("limit"), "limit", _PAGE) or _PAGE
    places = sorted(
        ((f"{key(item)[0]:020.6f}_{key(item)[1]}", item) for item in items),
        key=lambda pair: pair[0],
        reverse=backwards,
    )
    if last := query.get("nextToken"):
        places = [pair for pair in places if (pair[0] < last if backwards else pair[0] > last)]
    more = {"x-next-token": places[limit - 1][0]} if len(places) > limit else {}
    return web.json([show(item) for _, item in places[:limit]], headers=more)


async def sample(session: Session) -> Json:
    """Measure the metrics. CPU use is the mean since the last sample, or since the boot."""
    info, now = await session.box.info(), time.time()
    cached = re.search(
        rb"\nCached: *(\d{1,15})", await session.box.files.read("/proc/meminfo", length=4096)
    )
    uptime, cpu_time = session.cpu_before if session.cpu_before[0] < info.uptime else (0, 0)
    session.cpu_before = info.uptime, info.cpu_time
    busy = (info.cpu_time - cpu_time) / max((info.uptime - uptime) * info.cpus, 0.01)
    return {
        "timestamp": as_datetime(now),
        "timestampUnix": int(now),
        "cpuCount": info.cpus,
        "cpuUsedPct": round(min(max(busy, 0), 1) * 100, 2),
        "memTotal": info.memory.total,
        "memUsed": info.memory.total - info.memory.available,
        "memCache": int(cached[1]) << 10 if cached else 0,
        "diskTotal": info.disk.total,
        "diskUsed": info.disk.total - info.disk.available,
    }


def _is_of(template: str, wanted: str | None) -> bool:
    return wanted in (None, template, template.partition(":")[0])


def _identity(lease: Lease) -> Json:
    names = {"sandboxID": lease.id, "templateID": lease.template, "alias": lease.template}
    return names | {"clientID": "keelvm", "envdVersion": ENVD_VERSION}


def _state(session: Session) -> str:
    return (
        "running" if session.info and session.info.state not in ("paused", "stopped") else "paused"
    )


def as_datetime(unix_time: float) -> datetime.datetime:
    return datetime.datetime.fromtimestamp(unix_time, datetime.UTC)
