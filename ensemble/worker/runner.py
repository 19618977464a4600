"""Runs tasks in a helper that stays as their parent, one after the other in the same place.

Where a task has plainly succeeded, the helper itself takes a successor from the worker's backlog. So the CPU does
not wait for the worker between two tasks, and the worker does not wake for each. The worker judges all other ends.
"""

import contextlib
import marshal
import os
import select
import signal
import time
from collections.abc import Sequence
from typing import Any, NoReturn

from ensemble.worker import examination, files, outcomes, process_tree, progress
from ensemble.worker.protocol import MEMORY_FILES, Examine, Findings, PlaceMessage, RunCommand, Start
from ensemble.worker.spawning import Refusal, Spawner

_UNANNOUNCED_SECONDS = 0.05
"""The worker hears of a task's first process only after so long, and so of most never."""
_LONGEST_SERIES = 1000
"""Then the worker gets a chance to replace the helper."""
_PIECE_BYTES = progress.MOST_BYTES // 2
_PIECE_CHARACTERS = _PIECE_BYTES // 4
_MOST_PIECES = 64


def needs_worker(order: RunCommand) -> bool:
    """Returns whether the worker has something to do before the task's start, or after its success."""
    if (examine := order.get("examine")) is None:
        return False
    reads_log = not order["stdout"] and not all(file for _, file, _ in examine["rules"])
    return reads_log or "watched" in examine


class Runner:
    """Is the parent of a helper's tasks and of their orphans, and passes on what they write to the node's log.

    The worker makes it, and each helper inherits a copy.
    """

    def __init__(self, spawner: Spawner, notes: progress.Progress) -> None:
        self._spawner, self._notes = spawner, notes
        self._pid = self._signals = 0
        self._poll = select.poll()
        self._streams: dict[int, int] = {}
        """By the reading end of a pipe, the number under which tasks get its other end."""
        self._writing_ends: dict[int, int] = {}
        """By that number."""
        self._report: int | None = None
        """The file for the reports of scripts, which is emptied after each."""
        self._is_signaled = False

    def run(
        self,
        order: Start | RunCommand,
        new_place: PlaceMessage | None,
        pinned: bool,
        prepared: bool,
        stays: bool,
        numbers: Sequence[int],
        *descriptors: int,
    ) -> tuple[Any, ...] | Refusal:
        """Runs a task by `Spawner.spawn`, and then its successors.

        Without a `new_place`, it has the place of the one before. A descriptor beyond `numbers` is an offer's.

        The result is about the last task that it has come to, and has the fields of an `Exit`: plain values take much
        less time to pickle than objects of a class.
        """
        if new_place:  # First of all, since the worker will not send it again.
            self._spawner.place = new_place
        descriptors, offers = descriptors[: len(numbers)], descriptors[len(numbers) :]
        cpus, count = os.sched_getaffinity(0), 0
        try:
            while True:
                announce_at = time.monotonic() + _UNANNOUNCED_SECONDS
                if stays:
                    try:
                        own = self._open(order)
                    except OSError as error:
                        _close(descriptors)
                        return Refusal(error, prepared)
                    numbers, descriptors = (*numbers, *own), (*descriptors, *own.values())
                process = self._spawner.spawn(order, pinned, prepared, stays, numbers, *descriptors)
                if isinstance(process, Refusal):
                    return process
                end = self._wait(process.pid, announce_at)
                process.returncode = end.status
                has_reported = self._pass_on_report(end)
                now, count = time.monotonic(), count + 1
                # Once the worker knows the process it may stop it, and then 0 need not mean success.
                is_plain = not (end.status or has_reported or self._is_signaled) and now < announce_at
                # A change to the job's cpuset resets the mask.
                may_go_on = (
                    offers and is_plain and count < _LONGEST_SERIES and os.sched_getaffinity(0) == cpus
                )
                findings = None
                if may_go_on and "examine" in order:
                    findings = self._examine(order["examine"], end)
                    may_go_on, now = findings is not None, time.monotonic()
                if not may_go_on or (successor := _take(offers[0])) is None:
                    return tuple(end)
                # Before the start: a task that the worker has not heard of has not begun.
                self._notes.post((progress.SUCCEEDED, self._pid, end.usage, now, successor["id"], findings))
                order, prepared, numbers, descriptors = successor, False, (), ()
        finally:
            self._is_signaled = False
            _close(offers)

    def _examine(self, order: Examine, end: process_tree.Exit) -> Findings | None:
        """Returns the findings about a task's files, or None if the worker has to have them examined."""
        # The file system may stall, or a pattern may end this process. Neither must cost the task its exit status.
        self._notes.post((progress.EXITED, self._pid, tuple(end)))
        findings = examination.at_once(order)
        return findings if len(marshal.dumps(findings)) <= _PIECE_BYTES else None  # type: ignore[arg-type]

    def _set_up(self) -> None:
        process_tree.adopt_orphans()
        self._signals, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        self._poll.register(self._signals, select.POLLIN)
        self._pid = os.getpid()

    def _open(self, order: Start | RunCommand) -> dict[int, int]:
        """Returns descriptors for the task's report and for output without a file, by their numbers in the task."""
        if not self._pid:
            self._set_up()
        own = {}
        for number, path in ((1, order["stdout"]), (2, order["stderr"])):
            if not path:
                if number not in self._writing_ends:
                    reading, self._writing_ends[number] = os.pipe2(os.O_CLOEXEC)
                    self._streams[reading] = number
                    self._poll.register(reading, select.POLLIN)
                os.set_blocking(self._writing_ends[number], True)  # The last task may have changed that.
                own[number] = self._writing_ends[number]
        if order["op"] == "run" and "script" in order:
            own[MEMORY_FILES[1]] = self._report = self._report or files.nameless("")
        return {number: os.dup(descriptor) for number, descriptor in own.items()}

    def _pass_on_report(self, end: process_tree.Exit) -> bool:
        """Sends the task's report to the worker if that has to see it. Returns whether it has."""
        if self._report is None or not (text := files.read_nameless(self._report)):
            return False
        os.ftruncate(self._report, 0)
        os.lseek(self._report, 0, os.SEEK_SET)
        if not (end.status or outcomes.without_replacement(text)[0]):
            return False
        # As text, since a worker with many tasks may have no descriptor to spare.
        for start in range(0, len(text), _PIECE_CHARACTERS):
            self._notes.post((progress.REPORT, self._pid, text[start : start + _PIECE_CHARACTERS]))
        return True

    def _wait(self, first: int, announce_at: float) -> process_tree.Exit:
        """Returns how the first process has ended, once the task has no others and all its output is passed on."""
        end, is_announced, has_children = None, False, True
        while end is None:
            pause = announce_at - time.monotonic()
            if pause <= 0 and not is_announced:
                is_announced = True
                self._notes.post((progress.BEGAN, self._pid, first), urgent=True)
            if self._read_ready(None if is_announced else 1000 * pause, urgent=is_announced)[0]:
                try:
                    while exited := process_tree.reap_any():
                        if exited.pid == first:
                            end = exited
                except ChildProcessError:
                    has_children = False
        if has_children:
            self._hand_over(end)
        for _ in range(_MOST_PIECES):
            if not (self._streams and self._read_ready(0, urgent=False)[1]):
                break
        return end

    def _read_ready(self, milliseconds: float | None, urgent: bool) -> tuple[bool, bool]:
        """Waits for signals and for output, which it passes on. Returns for each whether there was any."""
        has_signals = has_output = False
        for descriptor, _ in self._poll.poll(milliseconds):
            data = os.read(descriptor, _PIECE_BYTES)
            if descriptor == self._signals:
                has_signals = True
                self._is_signaled |= data.count(signal.SIGCHLD) < len(data)
            else:
                has_output = True
                self._notes.post((progress.OUTPUT, self._pid, self._streams[descriptor], data), urgent)
        return has_signals, has_output

    def _hand_over(self, end: process_tree.Exit) -> NoReturn:
        """Leaves the rest of a task to the worker: its pipes, and by exiting, its orphans."""
        self._pass_on_report(end)
        note = progress.LEFT_PROCESSES, self._pid, tuple(end), [*self._streams.values()]
        self._notes.post(note, descriptors=[*self._streams])
        os._exit(0)


def _take(offer: int) -> RunCommand | None:
    """Returns the next order of an offer, which nobody else can then get. See `backlog.py`."""
    with contextlib.suppress(BlockingIOError):
        if data := os.read(offer, progress.MOST_BYTES):
            order: RunCommand = marshal.loads(data)
            return order
    return None


def _close(descriptors: Sequence[int]) -> None:
    for descriptor in descriptors:
        os.close(descriptor)
