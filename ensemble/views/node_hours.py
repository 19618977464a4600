"""Shows a session's node hours, held, busy and idle, for `ensemble inspect` and `ensemble status`."""

from typing import Any

from ensemble.collector import collector_paused
from ensemble.journal import node_hours
from ensemble.journal.state import SessionState
from ensemble.session.config import Config
from ensemble.views import phrases
from ensemble.views.accounts import Account, in_all, settle
from ensemble.views.spans import spans


class NodeHours:
    """Holds where the nodes' time has gone, by pool and in all. It takes all tasks to find that out."""

    def __init__(self, state: SessionState, config: Config, now: float) -> None:
        with collector_paused():
            accounts = settle(state, *spans(state, config, now), now)
        self._by_pool = {pool: each.nodes for pool, each in accounts.items()}
        self._in_all = in_all(accounts.values()).nodes

    def lines(self) -> list[str]:
        if not self._in_all.total:
            return []
        named = [(phrases.line(pool, 30) or "no pool", each) for pool, each in self._by_pool.items()]
        rows = [("NODE HOURS", "HELD", "BUSY", "IDLE")]
        for name, each in [*(named if any(self._by_pool) else []), ("in all", self._in_all)]:
            busy = f"{_hours(each.busy / 3600)} ({each.busy / each.total:.0%})"
            rows.append(
                (name, _hours(each.total / 3600), busy, _hours(max(0, each.total - each.busy) / 3600))
            )
        return phrases.table(rows)

    def as_json(self) -> dict[str, Any]:
        pools = [{"pool": pool or None, **_as_json(each)} for pool, each in self._by_pool.items()]
        return {**_as_json(self._in_all), "pools": pools}


def against_the_budget(state: SessionState, now: float) -> str:
    """Says what the jobs that a session with pools has submitted have cost so far. It needs no task."""
    used, limit = node_hours.used(state.jobs, now), state.pools.max_node_hours if state.pools else 0
    if not limit:
        return f"{_hours(used)} held" if used else ""
    words = f"{_hours(used)} held, of a budget of {limit:,g}"
    committed = node_hours.committed(state.jobs, now)
    return words + (f"; the present jobs can bring that to {_hours(committed)}" if committed > used else "")


def _as_json(account: Account) -> dict[str, float]:
    parts = {"held": account.total, "busy": account.busy, "idle": max(0, account.total - account.busy)}
    return {name: round(seconds / 3600, 6) for name, seconds in parts.items()}


def _hours(hours: float) -> str:
    """Formats hours with about three digits, so that a short trial is not all zeros."""
    return f"{hours:,.0f}" if hours >= 100 else f"{round(hours, 4):.3g}"
