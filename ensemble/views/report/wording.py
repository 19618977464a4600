"""Formats the names, shares and times of the report."""

import time
from datetime import datetime, timedelta, timezone
from typing import NamedTuple

from ensemble.journal.task_state import StageState, TaskState
from ensemble.views import phrases


def short_stage_path(stage: StageState) -> str:
    """Returns what stands before a task's name in its path, from the first part that has a name."""
    if stage.pipeline.spec.name:
        return f"{stage.path}/"
    return f"{stage.spec.name}/" if stage.spec.name else ""


def short_path(task: TaskState) -> str:
    return short_stage_path(task.stage) + (task.spec.name or task.spec.uid)


def one_line(name: str) -> str:
    return name if name.isprintable() else phrases.line(name, 1000)


def percent(part: float, whole: float) -> str:
    share = 100 * part / whole
    if 1e-6 < share < 0.05:
        return "<0.1%"
    return f"{share:.1f}%" if 1e-6 < share < 9.95 or 99 < share < 99.95 else f"{abs(share):.0f}%"


class Unit(NamedTuple):
    """Gives all parts of the node time the same decimals, so that a reader can add them up."""

    name: str
    seconds: int
    decimals: int

    @classmethod
    def for_node_seconds(cls, total: float) -> "Unit":
        """Chooses the unit of time. A short trial would be all zeros in hours."""
        name, seconds = (
            ("hours", 3600) if total >= 3600 else ("minutes", 60) if total >= 600 else ("seconds", 1)
        )
        return cls(name, seconds, 0 if total >= 1000 * seconds else 1 if total >= 10 * seconds else 2)

    def of(self, seconds: float) -> str:
        amount, least = max(0, seconds) / self.seconds, 10**-self.decimals
        return f"<{least}" if 1e-6 < amount < least / 2 else f"{amount:,.{self.decimals}f}"


class Clock:
    """Gives all times in the zone that this computer has now, so that no reader's browser brings in another."""

    def __init__(self, now: float) -> None:
        local = time.localtime(now)
        self.offset = local.tm_gmtoff
        self._zone = timezone(timedelta(seconds=self.offset))
        self.zone = local.tm_zone if local.tm_zone.isalpha() else str(self._zone)
        self.in_full = self.zone if self.zone == str(self._zone) else f"{self.zone} ({self._zone})"

    def at(self, moment: float) -> str:
        return f"{datetime.fromtimestamp(moment, self._zone):%Y-%m-%d %H:%M} {self.zone}"
