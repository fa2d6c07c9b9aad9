"""Whether a server claims to speculate, and whether it did while we watched."""

import re
from typing import Any

from losscheck.subjects.http import Client

_COUNTER = re.compile(
    r"^\w+[:_]spec_decode_num_(?:draft|accepted)\w*(?<!_created)(?:\{.*\})? +([\d.]+(?:e\+?\d+)?)",
    re.M,
)


class SpeculationWatch:
    """Made before the first request, since a counter may hold the drafts of other clients."""

    def __init__(self, client: Client, dialect: str) -> None:
        self._client, self._dialect = client, dialect
        self._before = self._counters()

    def ran(self) -> bool | None:
        """What the server's own pages say. None: it makes no claim to speculate."""
        if (now := self._counters()) is not None:
            return now > (self._before or 0)
        if self._before is not None:  # it has made the claim, and now shows no proof
            return False
        if self._dialect == "llama.cpp":  # a slot can only claim; proof comes with each reply
            claimed = any(slot.get("speculative") for slot in _objects(self._page("/slots")))
            return False if claimed else None
        if self._dialect == "sglang":
            for info in _objects([self._page("/server_info") or self._page("/get_server_info")]):
                if info.get("speculative_algorithm"):
                    states = _objects(info.get("internal_states"))
                    return any(state.get("avg_spec_accept_length") for state in states)
        return None

    def _counters(self) -> float | None:
        metrics = self._page("/metrics")
        counts = _COUNTER.findall(metrics) if isinstance(metrics, str) else []
        return sum(map(float, counts)) if counts else None

    def _page(self, path: str) -> Any:
        return self._client.look_up(path)


def _objects(items: Any) -> list[dict[str, Any]]:
    return [item for item in items if isinstance(item, dict)] if isinstance(items, list) else []
