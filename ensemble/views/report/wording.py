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
    name: str
    seconds: int

    @classmethod
    def for_node_seconds(cls, node_seconds: float) -> "Unit":
        """Chooses the unit of time. A short trial would be all zeros in hours."""
        if node_seconds >= 3600:
            return cls("hours", 3600)
        return cls("minutes", 60) if node_seconds >= 120 else cls("seconds", 1)

    def of(self, seconds: float) -> str:
        return phrases.number(max(0, seconds) / self.seconds)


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
