"""Tells the pilot when a task has begun late, so that the wait does not count against its `timeout`."""

from collections.abc import Iterable

from ensemble.worker.protocol import Began
from ensemble.worker.task import WorkerTask

_LOOK_SECONDS = 0.1


class LateStarts:
    """Looks at the tasks that the pilot has asked about, until each has a process of its own."""

    def __init__(self) -> None:
        self._awaited: dict[int, bool] = {}
        """By tag, whether it has been found waiting."""
        self._next_look = 0.0

    def __bool__(self) -> bool:
        return bool(self._awaited)

    def watch(self, tag: int) -> None:
        self._awaited[tag] = False

    def step(self, now: float, tasks: Iterable[WorkerTask]) -> list[Began]:
        """Returns news of those among the worker's `tasks` that have begun, after they had been found waiting."""
        if now < self._next_look:
            return []
        self._next_look = now + _LOOK_SECONDS
        awaited, self._awaited, news = self._awaited, {}, []
        for task in tasks:
            if (tag := task.order["id"]) not in awaited:
                continue
            if task.first is None and task.end is None:
                self._awaited[tag] = now > task.received + _LOOK_SECONDS
            elif awaited[tag]:
                news.append(Began(op="began", id=tag))
        return news
