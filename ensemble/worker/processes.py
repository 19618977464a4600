"""Runs the tasks of one worker, as trees of processes. A task has ended when the last of its tree has."""

import contextlib
import errno
import os
import signal
import time
from collections import deque
from functools import partial
from itertools import chain
from typing import Any

from ensemble.worker import limits, orphans, outcomes, process_tree, progress, runner, watched_files
from ensemble.worker.backlog import Backlog
from ensemble.worker.file_calls import FileCall, FileCalls
from ensemble.worker.grace import Grace
from ensemble.worker.helpers import Helpers
from ensemble.worker.late_starts import LateStarts
from ensemble.worker.logs import Log
from ensemble.worker.memory import MemoryKills
from ensemble.worker.notice import Notice
from ensemble.worker.protocol import (
    DYING_SECONDS,
    Began,
    Crowded,
    Ended,
    Findings,
    Returned,
    RunCommand,
    Start,
)
from ensemble.worker.sentinel import Sentinel
from ensemble.worker.spawning import Refusal, Spawner
from ensemble.worker.stopping import Stopping
from ensemble.worker.task import WorkerTask

_RETRY_SECONDS = 0.1
_CROWDED_SECONDS = 600
_LAUNCHER_LOOK_SECONDS = 2
_SHORTAGES = (errno.EAGAIN, errno.ENOMEM, errno.ENFILE, errno.EMFILE, errno.ETOOMANYREFS)
_STARTS_IN_A_STEP = 16
"""Each start takes a descriptor, which the loop frees between steps."""
_QUICK_TASKS = 8
"""Helpers stay, to start one task after another, while so many begin and end within a second."""


class Processes:
    """Starts tasks through helpers, and follows them to their end. It never touches a task's files itself."""

    def __init__(
        self,
        spawner: Spawner,
        helpers: Helpers,
        calls: FileCalls,
        memory: MemoryKills,
        log: Log,
        sentinel: Sentinel,
        notice: Notice,
        notes: progress.Progress,
    ) -> None:
        self.spawner, self._helpers, self._calls = spawner, helpers, calls
        self._memory, self._log, self._notes = memory, log, notes
        self._sentinel, self._notice = sentinel, notice
        self._backlog = Backlog()
        self.late_starts = LateStarts()
        self._orphans = orphans.Orphans(lambda pid: pid in helpers or pid == sentinel.parent)
        self._has_ended_one = False
        """Since the last look at the orphans, one of which may have had that task among its possible owners."""
        self._most = limits.most_tasks()
        self._waiting: deque[WorkerTask] = deque()
        self._looked_at: dict[WorkerTask, FileCall] = {}
        """Those whose input files are being looked at, before they wait to start."""
        self._next_try = 0.0
        self._crowded_since: float | None = None
        self._has_reported_crowding = False
        self._running: dict[int, WorkerTask] = {}
        """By `WorkerTask.pid`, from the moment that a helper has been asked to start them."""
        self._stopping = Stopping(self._new_grace)
        self._ending: dict[int, tuple[WorkerTask, float]] = {}
        """By tag, those whose first process has exited, each with the time by which the others have to."""
        self._outcomes = outcomes.Outcomes(calls, log, memory, self._report)
        self.examiner = self._outcomes.examiner
        self._last_starts = deque([float("-inf")] * _QUICK_TASKS, _QUICK_TASKS)
        """When the tasks began that were the last to exit."""
        self._next_look: float | None = None
        self._news: list[Ended | Returned | Began | Crowded] = []

    def __len__(self) -> int:
        return len(self._running) + len(self._ending) + len(self._outcomes.tasks)

    @property
    def has_offers(self) -> bool:
        """Returns whether helpers can go on with prefetched tasks by themselves."""
        return self._backlog.has_offers

    @property
    def held_back(self) -> set[int]:
        return {task.order["id"] for task in chain(self._waiting, self._looked_at)}

    @property
    def pause(self) -> float | None:
        """Returns the seconds until `step` is due, if no child ends and no helper answers before."""
        if self._waiting:
            return self._next_try - time.monotonic()
        if (backlog_pause := self._backlog.pause) is not None:
            return backlog_pause
        if self._ending or self._stopping or self.late_starts:
            return _RETRY_SECONDS
        return None if self._next_look is None else self._next_look - time.monotonic()

    def start(self, order: Start | RunCommand) -> None:
        if order["op"] == "run" and order["place"] is None:
            self._backlog.add(order)
        else:
            self._line_up(
                WorkerTask(order, time.monotonic(), order["place"] if order["op"] == "run" else None)
            )

    def start_pooled(self, task: WorkerTask) -> None:
        """Starts a pooled Python process, which is watched and ended as a task is."""
        self._waiting.append(task)

    def output_seen(self, tag: int) -> int:
        """Returns the bytes that the task has written to the node's log."""
        tasks = (task for task in self._running.values() if task.order["id"] == tag)
        return sum(stream.size for task in tasks for stream in task.streams.values())

    def replace_helpers(self) -> None:
        """Has new helpers start all further tasks, since the present ones have outdated copies of the spawner."""
        self._helpers.use_up()
        self._backlog.suspend_offers()

    def give_back_prefetched(self) -> None:
        self._news += self._backlog.withdraw(None, is_unwanted=False)

    def stop(self, tag: int | None = None) -> None:
        """Stops one task, or with None all."""
        self._news += self._backlog.withdraw(tag, is_unwanted=True)
        for task in [task for task in self._looked_at if tag in (None, task.order["id"])]:
            self._calls.cancel(self._looked_at[task])
            self._on_looks(task, None)
        for task in [task for task in self._waiting if tag in (None, task.order["id"])]:
            self._waiting.remove(task)
            self._news.append(outcomes.unstarted(task.order, outcomes.STOPPED_EARLY))
        for task in self._running.values():
            if tag in (None, task.order["id"]):
                task.unwanted = True
                self._stopping.add(task)
        for task, _ in self._ending.values():
            if tag in (None, task.order["id"]):
                task.unwanted = True
        for task in self._outcomes.tasks.values():
            if tag in (None, task.order["id"]):
                task.unwanted = True
                self._outcomes.hurry(task)

    def step(self) -> list[Ended | Returned | Began | Crowded]:
        now = time.monotonic()
        self._catch_up()
        self._reap()
        if self._stopping:
            for task in self._stopping.step(now):
                self._give_up(task)
        if self._ending or (self._orphans and self._has_ended_one):
            self._has_ended_one = False
            self._kill_orphans(now)
        if self._next_look is not None and self._next_look <= now:
            self._look_for_failed_ranks(now)
        if self._waiting and self._next_try <= now:
            self._start_waiting(now)
        if self.late_starts:
            self._news += self.late_starts.step(now, chain(self._waiting, self._running.values()))
        news, self._news = self._news + self._backlog.overdue(), []
        if not self._log.lack_of_space:
            self._backlog.offer()
        return news

    def _line_up(self, task: WorkerTask) -> None:
        if "examine" in task.order and (watched := task.order["examine"].get("watched")):
            self._looked_at[task] = self._calls.add(
                watched_files.before, [watched], partial(self._on_looks, task)
            )
        else:
            self._waiting.append(task)

    def _on_looks(self, task: WorkerTask, looks: list[watched_files.Look] | None) -> None:
        del self._looked_at[task]
        if looks is not None:
            task.order["examine"]["looks"] = looks
        self._waiting.append(task)

    def _reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while end := process_tree.reap_any():
                self._catch_up()
                self._helpers.forget(end.pid)
                self._orphans.forget(end.pid)
                if task := self._running.get(end.pid):
                    self._on_exit(task, task.end or end)
                    self._ending[task.order["id"]] = task, task.exited + DYING_SECONDS

    def _catch_up(self) -> None:
        """Takes in the notes of the helpers that stay. Until then, a helper may be at a later task than it seems."""
        for (kind, helper, *fields), descriptors in self._notes.read():
            if (task := self._running.get(helper)) is None:  # It has been given up.
                for descriptor in descriptors:
                    os.close(descriptor)
            elif kind == progress.SUCCEEDED:
                self._on_succeeded(task, *fields)
            elif kind == progress.EXITED:
                task.end = process_tree.Exit(*fields[0])
            elif kind == progress.OUTPUT:
                number, data = fields
                self._log.add(task.stream(number), data)
            elif kind == progress.BEGAN:
                (task.first,) = fields
                self._close_offer(task)  # After so long a task, its helper leaves the next to the worker.
            elif kind == progress.REPORT:
                task.reported += fields[0]
            else:
                end, numbers = fields
                task.end = process_tree.Exit(*end)
                for number, descriptor in zip(numbers, descriptors, strict=False):
                    self._log.follow(task.stream(number), descriptor)

    def _on_succeeded(
        self, task: WorkerTask, usage: tuple[float, float], exited: float, tag: int, findings: Findings | None
    ) -> None:
        """Tells of a task's success, after which its helper has taken the task with this tag."""
        assert task.order["op"] == "run", "only those have offers"
        order, is_unwanted = self._backlog.on_taken(task.order["task_class"], tag)
        task.usage = usage
        ended = self._outcomes.of_success(task)
        ended["successor"], ended["seconds"] = tag, exited - task.received
        if findings is not None:
            ended["findings"] = findings
        self._news.append(ended)
        self._has_ended_one = True
        if task.stopped:
            self._stopping.discard(task)
        self._running[task.pid] = successor = WorkerTask(order, exited, task.place)
        successor.started, successor.pid = exited, task.pid
        successor.helper_stays = successor.has_offer = True
        if is_unwanted:
            successor.unwanted = True
            self._stopping.add(successor)
        self._last_starts.append(task.started)
        self._helpers.count_request(task.pid)
        self._memory.look()

    def _on_exit(self, task: WorkerTask, end: process_tree.Exit) -> None:
        self._leave(task)
        self._next_try = 0  # It has made room.
        task.exited, task.status, task.usage = time.monotonic(), end.status, end.usage
        task.group = end.pid
        self._last_starts.append(task.started)

    def _leave(self, task: WorkerTask) -> None:
        del self._running[task.pid]
        self._has_ended_one = True
        self._close_offer(task)
        if task.stopped:
            self._stopping.discard(task)
        if task.file_call:
            self._calls.cancel(task.file_call)
            task.file_call = None

    def _close_offer(self, task: WorkerTask) -> None:
        if task.has_offer and task.order["op"] == "run":
            task.has_offer = False
            self._news += self._backlog.remove_taker(task.order["task_class"])

    def _give_up(self, task: WorkerTask) -> None:
        """Ends a task whose process has outlived KILL. That counts as one of its orphans from now on."""
        for pid in process_tree.trees([task.pid]):
            self._orphans.assign(pid, task.order["id"])
            process_tree.send([pid], signal.SIGKILL)
        self._helpers.forget(task.pid)
        self._on_exit(task, task.end or process_tree.Exit(-signal.SIGKILL, (0, 0), task.pid))
        self._ending[task.order["id"]] = task, task.exited

    def _kill_orphans(self, now: float) -> None:
        """Kills the orphans that no task needs any more, and passes on the tasks that have none left."""
        exited = {tag: task for tag, (task, _) in self._ending.items()}
        busy: set[int] = set()
        if found := self._orphans.find(exited, self._running.values()):
            busy = busy.union(*found.values())
            in_grace = {tag for tag in busy & exited.keys() if self._give_grace(exited[tag], found, now)}
            groups = {task.group for tag, task in exited.items() if tag not in in_grace}
            for pid, owners in found.items():
                if owners.isdisjoint(in_grace):
                    orphans.kill(pid, groups)
        for tag, (task, deadline) in list(self._ending.items()):
            if tag not in busy or now > deadline:
                del self._ending[tag]
                self._outcomes.add(task, self._node, stuck=tag in busy)

    @property
    def _node(self) -> str:
        return self.spawner.direct.node if self.spawner.direct else ""

    def _is_signaled(self, task: WorkerTask) -> bool:
        return signal.SIGTERM in self._sentinel.signals() and not self._notice.has_spared(task.order["id"])

    def _new_grace(self, task: WorkerTask) -> Grace:
        return Grace(self._is_signaled(task), self._notice.stop_seconds)

    def _give_grace(self, task: WorkerTask, found: dict[int, set[int]], now: float) -> bool:
        """Warns the orphans of a task that is being stopped. Returns whether they get more time."""
        if self._notice.has_reached(tag := task.order["id"]) and not (task.stopped or task.unwanted):
            self._ending[tag] = task, now + DYING_SECONDS  # They have all of a preemption's grace time.
            return True
        # The batch system's TERM can end the first process before it reaches the worker.
        if task.grace is None:
            if not (task.stopped or task.unwanted or self._is_signaled(task)):
                return False
            task.grace = self._new_grace(task)
        return task.grace.lasts((pid for pid, owners in found.items() if tag in owners), now)

    def _report(self, task: WorkerTask, ended: Ended) -> None:
        """Tells of a task's end. If it has succeeded, a prefetched task takes its place."""
        order = task.order
        has_failed = ended["status"] != 0 or task.unwanted or "stuck" in ended or "full" in ended
        has_failed = has_failed or ("findings" in ended and "missing" in ended["findings"])
        if order["op"] == "run" and not has_failed and (successor := self._backlog.take(order["task_class"])):
            ended["successor"], ended["seconds"] = successor["id"], task.exited - task.received
            self._line_up(WorkerTask(successor, task.exited, task.place))
        self._news.append(ended)

    def _look_for_failed_ranks(self, now: float) -> None:
        """Looks for the files that failed ranks leave, in order to stop their tasks.

        Some launchers let the other ranks wait for ever. Each gets a few seconds to do better.
        """
        watched = [(task, file) for task in self._running.values() if (file := _failure_file(task))]
        if self._notice.has_come:  # The others may be saving their work, and the grace time has its own end.
            watched = []
        self._next_look = now + _LAUNCHER_LOOK_SECONDS if watched else None
        for task, file in watched:
            # Until the task has begun, the file may be an earlier attempt's.
            if not task.file_call and task.first:
                task.file_call = self._calls.add(os.path.exists, [file], partial(self._on_failure_file, task))

    def _on_failure_file(self, task: WorkerTask, exists: bool | None) -> None:
        task.file_call = None
        task.failure_seen = task.failure_seen + 1 if exists else 0
        if task.failure_seen > 2:
            self._stopping.add(task)

    def _start_waiting(self, now: float) -> None:
        self._memory.look()
        for _ in range(min(len(self._waiting), _STARTS_IN_A_STEP)):
            task = self._waiting[0]
            overdue = self._crowded_since is not None and now > self._crowded_since + _CROWDED_SECONDS
            if len(self) >= self._most and not overdue:
                return self._wait_for_room(now)
            try:
                self._spawn(task, now)
                self._crowded_since = None
            except ConnectionError:  # The idle helper had been killed.
                continue
            except (OSError, ValueError) as error:
                if _is_shortage(error) and not overdue:
                    return self._wait_for_room(now, error)
                self._news.append(outcomes.refused(task.order, error, self._node))
            self._waiting.popleft()
        if not self._waiting:
            self._crowded_since = None
        return None

    def _wait_for_room(self, now: float, shortage: Exception | None = None) -> None:
        self._crowded_since = self._crowded_since or now
        self._next_try = now + _RETRY_SECONDS
        if shortage:
            self._helpers.dismiss(idle_seconds=0)
        if getattr(shortage, "errno", None) == errno.EMFILE:
            limits.allow_more_files()
        if not self._has_reported_crowding:
            self._has_reported_crowding = True
            self._news.append(Crowded(op="crowded", running=len(self)))

    def _spawn(self, task: WorkerTask, now: float) -> None:
        """Hands a task to a helper. After an OSError or a ValueError it can be tried again."""
        cpus = task.place["pin"] if task.place else []
        # A helper that stays takes room under the limit on processes, and hides a pooled process's id.
        is_quick = now < self._last_starts[0] + 1
        has_room = 2 * len(self) < self._most
        task.helper_stays = is_quick and has_room and self._orphans.adopts and not task.descriptors
        theirs: dict[int, int] = {}
        try:
            task.open(self._log, theirs)
            limits.check_spare_files()
            # One that turns into the task has to be new, or its earlier use of the CPU would count.
            helper = self._helpers.take(cpus) if task.helper_stays else self._helpers.fork()
            task.unpinned = helper.affinity.pin(cpus)
            pinned = bool(cpus) and not task.unpinned
            new_place = None if task.place == helper.place else task.place
            request = (task.order, new_place, pinned, task.prepared, task.helper_stays, [*theirs])
            descriptors = [*theirs.values(), *self._open_offer(task)]
            self._helpers.ask(helper, None, request, partial(self._on_answer, helper.pid), descriptors)
            helper.place = task.place
        except BaseException:
            self._close_offer(task)
            task.close(self._log)
            raise
        finally:
            for descriptor in theirs.values():
                os.close(descriptor)
        task.started, task.pid = time.monotonic(), helper.pid
        self._running[task.pid] = task
        if self._next_look is None and _failure_file(task):
            self._next_look = task.started + _LAUNCHER_LOOK_SECONDS

    def _open_offer(self, task: WorkerTask) -> list[int]:
        """Returns the descriptor from which the task's helper is to take successors, if it may."""
        order = task.order
        if order["op"] != "run" or not task.helper_stays or task.unpinned or runner.needs_worker(order):
            return []
        if (
            "examine" in order and self.examiner.has_slow_patterns
        ):  # Only the examiner knows which to give up.
            return []
        if (descriptor := self._backlog.add_taker(order["task_class"])) is None:
            return []
        task.has_offer = True
        return [descriptor]

    def _on_answer(self, helper: int, answer: tuple[Any, ...] | Refusal | None) -> None:
        if answer is None:  # The helper has turned into the task. If it has died instead, `_reap` finds that.
            if not (task := self._running[helper]).helper_stays:
                task.first = helper
            return
        self._catch_up()
        task = self._running[helper]
        if not isinstance(answer, Refusal):
            self._on_exit(task, process_tree.Exit(*answer))
            self._outcomes.add(task, self._node, stuck=False)  # A helper answers only if no process is left.
        else:
            self._leave(task)
            task.close(self._log)
            task.prepared = answer.prepared
            now = time.monotonic()
            if _is_shortage(answer.error) and not task.stopped and now < task.received + _CROWDED_SECONDS:
                self._waiting.appendleft(task)
                self._wait_for_room(now, answer.error)
            else:
                self._news.append(outcomes.refused(task.order, answer.error, self._node))


def _is_shortage(error: Exception) -> bool:
    return isinstance(error, OSError) and error.errno in _SHORTAGES


def _failure_file(task: WorkerTask) -> str:
    return task.order["rank_failed"] if task.order["op"] == "start" else ""
