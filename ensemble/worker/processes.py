"""The tasks of one worker, as trees of processes. A task has ended when the last of its tree has."""

import contextlib
import errno
import os
import signal
import time
from collections import deque

from ensemble.worker import family, files, limits, marks, spawning
from ensemble.worker.backlog import Backlog
from ensemble.worker.logs import Log
from ensemble.worker.memory import MemoryKills
from ensemble.worker.protocol import DYING_SECONDS, GRACE_SECONDS, Crowded, Ended, Returned, Run, Start
from ensemble.worker.spawning import Spawner, Task

_RETRY_SECONDS = 0.1
_CROWDED_SECONDS = 600
_LAUNCHER_LOOK_SECONDS = 2
_SHORTAGES = (errno.EAGAIN, errno.ENOMEM, errno.ENFILE, errno.EMFILE)


class Processes:
    def __init__(self, epoch: int, memory: MemoryKills, log: Log) -> None:
        self.spawner = Spawner(epoch, log)
        self._memory, self._log, self._backlog = memory, log, Backlog()
        self._adopts = family.adopt_orphans()
        self._most = limits.most_tasks()
        self._waiting: deque[Task] = deque()
        self._crowded_since: float | None = None
        self._has_complained = False
        self._running: dict[int, Task] = {}
        self._kill_at: dict[int, float] = {}
        self._ending: dict[int, Task] = {}
        """By mark, those whose first process has exited."""
        self._owners: dict[int, set[int]] = {}
        """For each orphan, the tasks that it may have come from."""
        self._next_look: float | None = None
        self._news: list[Ended | Returned | Crowded] = []

    def __len__(self) -> int:
        return len(self._running) + len(self._ending)

    @property
    def held_back(self) -> set[int]:
        return {task.order["id"] for task in self._waiting}

    @property
    def pause(self) -> float | None:
        """The seconds until `step` is due, if no child ends before."""
        if (loans := self._backlog.pause) is not None:
            return loans
        if self._waiting or self._ending or self._kill_at:
            return _RETRY_SECONDS
        return None if self._next_look is None else self._next_look - time.monotonic()

    def start(self, order: Start | Run) -> None:
        if order["op"] == "run" and order["place"] is None:
            self._backlog.add(order)
        else:
            self._waiting.append(
                Task(order, time.monotonic(), order["place"] if order["op"] == "run" else None)
            )

    def start_helper(self, task: Task) -> None:
        """One of the worker's own, which is watched and ended as a task is."""
        self._waiting.append(task)

    def output_seen(self, mark: int) -> int:
        """The bytes that the task has written to the node's log."""
        tasks = (task for task in self._running.values() if task.order["id"] == mark)
        return sum(pipe.size for task in tasks for pipe in task.pipes)

    def stop(self, mark: int | None = None) -> None:
        """One task, or all."""
        self._news += self._backlog.withdraw(mark)
        for task in [task for task in self._waiting if mark in (None, task.order["id"])]:
            self._waiting.remove(task)
            self._news.append(_unstarted(task.order, "it was stopped before it began"))
        for pid, task in self._running.items():
            if mark in (None, task.order["id"]) and not task.stopped:
                task.stopped = True
                self._kill_at[pid] = time.monotonic() + GRACE_SECONDS
                # Commands such as `timeout` leave the group. A launcher tells its ranks itself.
                tree = [] if task.is_launcher else family.trees([pid])
                apart = [each for each in tree if (seen := family.status(each)) and seen.group != pid]
                family.send([-pid, *apart], signal.SIGTERM, signal.SIGCONT)

    def step(self) -> list[Ended | Returned | Crowded]:
        now = time.monotonic()
        self._reap(now)
        if self._ending:
            self._clear_up(now)
        for pid in [pid for pid, due in self._kill_at.items() if due <= now]:
            family.send([-pid], signal.SIGKILL)
            del self._kill_at[pid]
        if self._next_look is not None and self._next_look <= now:
            self._look_for_failed_ranks(now)
        if self._waiting:
            self._start_waiting(now)
        news, self._news = self._news + self._backlog.overdue(), []
        return news

    def _reap(self, now: float) -> None:
        with contextlib.suppress(ChildProcessError):
            # Not reaped yet, so that the id of its process group cannot have been given to another.
            while found := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                pid = found.si_pid
                if task := self._running.pop(pid, None):
                    family.send([-pid], signal.SIGKILL)
                _, status, used = os.wait4(pid, 0)
                self._kill_at.pop(pid, None)
                self._owners.pop(pid, None)
                if task:
                    task.exited, task.status = now, os.waitstatus_to_exitcode(status)
                    task.usage = round(used.ru_utime + used.ru_stime, 3), used.ru_maxrss // 1024
                    self._ending[task.order["id"]] = task

    def _clear_up(self, now: float) -> None:
        """Kills the orphans that no running task can own, and reports the tasks that have none left."""
        if self._adopts:
            orphans = [pid for pid in family.children(os.getpid()) if pid not in self._running]
        else:
            self._owners.clear()
            orphans = [process.pid for process in marks.find(self._ending.__contains__, None)]
        busy: set[int] = set()
        running = {task.order["id"] for task in self._running.values()} if orphans else set()
        for pid in orphans:
            if pid not in self._owners:
                # This is the first exit since it appeared, so its owner is still among these.
                present = running | self._ending.keys()
                self._owners[pid] = marks.look_at(pid).marks & present or present
            if not self._owners[pid] & running:
                family.send(family.trees([pid]), signal.SIGKILL)
                busy |= self._owners[pid]
        for mark, task in list(self._ending.items()):
            if mark not in busy or now > task.exited + DYING_SECONDS:
                del self._ending[mark]
                self._news.append(self._outcome(task, stuck=mark in busy))

    def _outcome(self, task: Task, stuck: bool) -> Ended:
        order, status = task.order, task.status
        report, stderr = self.spawner.collect(task)
        ended = Ended(
            op="ended", id=order["id"], status=status, report=report, stderr=stderr, usage=task.usage
        )
        if (error := self._log.error) and error.errno in files.FULL:
            ended["full"] = str(error.strerror)
        elif (
            order["op"] == "run"
            and not (status or stuck or task.stopped)
            and (heir := self._backlog.take(order["lane"]))
        ):
            ended["heir"], ended["seconds"] = heir["id"], task.exited - task.received
            self._waiting.append(Task(heir, task.exited, task.place))
        if stuck:
            ended["stuck"] = True
        if status and not task.stopped:
            killed = status in (-9, 137) or "\t137\t" in report or (task.is_launcher and not report)
            ended["oom"] = killed and self._memory.claim(since=task.started)
            ended["full"] = ended.get("full") or files.lack_of_space(order["sandbox"])
        return ended

    def _look_for_failed_ranks(self, now: float) -> None:
        """Some launchers let the other ranks wait for ever. Each gets a few seconds to do better."""
        watched = [(task, file) for task in self._running.values() if (file := _failure_file(task))]
        self._next_look = now + _LAUNCHER_LOOK_SECONDS if watched else None
        for task, file in watched:
            task.failure_seen = task.failure_seen + 1 if os.path.exists(file) else 0
            if task.failure_seen > 2:
                self.stop(task.order["id"])

    def _start_waiting(self, now: float) -> None:
        self._memory.look()
        while self._waiting:
            task = self._waiting[0]
            overdue = self._crowded_since is not None and now > self._crowded_since + _CROWDED_SECONDS
            if len(self) >= self._most and not overdue:
                return self._wait_for_room(now)
            try:
                self._spawn(task)
                self._crowded_since = None
            except OSError as error:
                if error.errno == errno.EMFILE:
                    spawning.allow_more_files()
                if error.errno in _SHORTAGES and not overdue:
                    return self._wait_for_room(now)
                self._news.append(_refused(task.order, error))
            except ValueError as error:  # Such as a path that this node's locale cannot spell.
                self._news.append(_unstarted(task.order, str(error)))
            self._waiting.popleft()
        self._crowded_since = None
        return None

    def _wait_for_room(self, now: float) -> None:
        self._crowded_since = self._crowded_since or now
        if not self._has_complained:
            self._has_complained = True
            self._news.append(Crowded(op="crowded", running=len(self)))

    def _spawn(self, task: Task) -> None:
        task.started = time.monotonic()
        task.pid = self.spawner.spawn(task)
        self._running[task.pid] = task
        if self._next_look is None and _failure_file(task):
            self._next_look = task.started + _LAUNCHER_LOOK_SECONDS


def _failure_file(task: Task) -> str:
    return task.order["rank_failed"] if task.order["op"] == "start" else ""


def _unstarted(order: Start | Run, why: str) -> Ended:
    return Ended(op="ended", id=order["id"], status=None, report="", stderr=why)


def _refused(order: Start | Run, error: OSError) -> Ended:
    ended = _unstarted(order, f"{error.filename}: {error.strerror}" if error.filename else str(error))
    if error.errno in files.FULL:
        ended["full"] = str(error.strerror)
    return ended
