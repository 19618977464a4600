"""Lets a worker outlive the TERM by which Slurm gives notice of a preemption, so that its tasks get the grace time.

That TERM looks like any other. So the worker starts nothing more, keeps its news back, and waits for the pilot to
say whether it is to stay.

Where the signal reaches every process, a task's exit status counts only if all its processes have ignored it. A look
afterwards cannot show that, since many a handler begins by ignoring further signals. So the worker also looks before.
"""

import contextlib
import os
import signal
import stat
import time
from collections import deque
from collections.abc import Collection

from ensemble.worker import process_tags, process_tree, protocol

_REPEAT_SECONDS = 2
"""For so long a further TERM is the same notice, which the worker's supervisor has passed on."""
_STEPS_APART_SECONDS = 0.05
"""Slurm signals one step after the other, so a look this recent may have come after a rank's TERM."""
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.1, 1.0
_PAUSE_PER_LOOK = 25
"""Keeps the looks to a small part of one CPU, however many processes the node has."""


class Notice:
    """Knows whether the notice has come, which tasks it has spared, and which get their checkpoint signal."""

    def __init__(self, node: str | None) -> None:
        self._node = node
        self.reach: protocol.Reach = ""
        self.has_come = False
        """Whether the worker has got the TERM, or the pilot has told it of the preemption."""
        self.has_reached_sentinel = False
        """If so, the TERM has reached all processes, whatever Slurm's settings seemed to say."""
        self.stop_seconds = protocol.GRACE_SECONDS
        """From TERM to KILL, for a task that is stopped."""
        self._signaled_at: float | None = None
        self._is_confirmed = False
        self._kept_back: list[protocol.News] = []
        self._looks: deque[tuple[float, set[int]]] = deque(maxlen=2)
        """When each of the latest looks was over, and the tasks that ignored TERM then."""
        self._spared: set[int] = set()
        self._to_warn: set[int] = set()
        self._last_start = self._due = time.monotonic()
        self._least_pause = _SHORTEST_PAUSE

    @property
    def pause(self) -> float | None:
        is_looking = self.reach == "all" and self._signaled_at is None
        return self._due - time.monotonic() if is_looking or self._to_warn else None

    def may_be(self, numbers: Collection[int]) -> bool:
        """Returns whether these signals, which would end the worker, may be the notice. A later TERM is the end."""
        is_first = self._signaled_at is None or time.monotonic() < self._signaled_at + _REPEAT_SECONDS
        return bool(self.reach) and set(numbers) == {signal.SIGTERM} and is_first

    @property
    def is_signaled(self) -> bool:
        return self._signaled_at is not None

    def on_signal(self) -> None:
        self.has_come, self._signaled_at = True, time.monotonic()
        earlier = [tags for at, tags in self._looks if at < self._signaled_at - _STEPS_APART_SECONDS]
        if earlier:
            self._spared = earlier[-1] & self._ignoring_term()

    def has_reached(self, tag: int) -> bool:
        """Returns whether the TERM may have reached one of the task's processes that does not ignore it."""
        has_reached_all = self.reach == "all" or self.has_reached_sentinel
        return self.is_signaled and has_reached_all and tag not in self._spared

    def has_spared(self, tag: int) -> bool:
        return self.is_signaled and not self.has_reached(tag)

    def confirm(self, order: protocol.Preempted) -> None:
        self.has_come = self._is_confirmed = True
        self._to_warn, self._due = set(order["warn"]), 0
        self.stop_seconds = min(self.stop_seconds, order["stop_seconds"])

    def on_start(self) -> None:
        """Has the next looks come soon, since a task is about to begin."""
        self._last_start = time.monotonic()
        self._due = min(self._due, self._last_start + self._least_pause)

    def keep_back(self, news: protocol.News) -> None:
        self._kept_back.append(news)

    def screen(self, news: list[protocol.News]) -> list[protocol.News]:
        """Notes in the news what the notice has done to each task. Returns the news that may be sent now."""
        for each in news:
            if each["op"] == "ended" or each["op"] == "cleaned_up":
                self._to_warn.discard(each["id"])
                if self.has_reached(each["id"]):
                    each["interrupted"] = True
                elif self.is_signaled:
                    each["spared"] = True
        self._kept_back += news
        if not self._is_confirmed:
            return []
        news, self._kept_back = self._kept_back, []
        return news

    def step(self) -> None:
        if (pause := self.pause) is None or pause > 0:
            return
        used = time.process_time()
        if self.reach == "all" and self._signaled_at is None:
            ignoring = self._ignoring_term()
            self._looks.append((time.monotonic(), ignoring))
        # Again and again, for the ranks that have yet to come to their command. A timer goes off only once.
        if self._to_warn:
            found = process_tags.find(self._to_warn.__contains__, self._node)
            # Slurm's own TERM need not have reached a guard that is not the first process of a step.
            process_tree.send((each.pid for each in found if each.is_guard()), signal.SIGTERM)
            _set_off_timers(found)
        self._least_pause = max(_SHORTEST_PAUSE, _PAUSE_PER_LOOK * (time.process_time() - used))
        now = time.monotonic()
        self._due = now + max(min((now - self._last_start) / 4, _LONGEST_PAUSE), self._least_pause)

    def kill_unreachable(self) -> None:
        """Kills the tasks that ignored TERM before it came, and still do. Time to handle it would be lost on them."""
        if tags := self._spared and self._spared & self._ignoring_term():
            found = process_tags.find(tags.__contains__, self._node)
            process_tree.send((each.pid for each in found if each.is_rank()), signal.SIGKILL)

    def _ignoring_term(self) -> set[int]:
        """Returns the tags of the tasks that have ranks on this node, all of whose processes ignore TERM."""
        ignoring: set[int] = set()
        heeding: set[int] = set()
        for process in process_tags.find(bool, self._node):
            if process.is_rank() and (seen := process_tree.status(process.pid)) and seen.alive:
                (ignoring if seen.ignores_term else heeding).update(process.tags)
        return ignoring - heeding


def _set_off_timers(processes: list[process_tags.Process]) -> None:
    """Writes a line to the pipe of each rank's checkpoint timer. See `launch_methods.checkpoint`."""
    for process in filter(process_tags.Process.is_wrapper, processes):
        path = f"/proc/{process.pid}/fd/{protocol.TIMER_PIPE}"
        with contextlib.suppress(OSError):  # The command has not begun or is over, or the timer has gone off.
            if stat.S_ISFIFO(os.stat(path).st_mode):
                with open(os.open(path, os.O_WRONLY | os.O_NONBLOCK), "wb", buffering=0) as pipe:
                    pipe.write(b"\n")
