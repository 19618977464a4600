"""Runs the views that go on until the session, or a task, has ended."""

import os
import shutil
import sys
import textwrap
import time
from collections.abc import Callable

from ensemble.journal.task_state import TaskState
from ensemble.model.states import FINAL
from ensemble.session import output
from ensemble.text import printable
from ensemble.views.observer import Observer
from ensemble.views.waiting import Waits

_FRAME_SECONDS = 1
_OUTPUT_SECONDS = 0.25
_ENTRIES_KEPT = 3
_LONGEST_SILENCE_SECONDS = 120


def watch(observer: Observer, draw: Callable[[], str], is_over: Callable[[], bool], in_place: bool) -> None:
    """Draws a view again and again until `is_over`.

    A terminal gets one picture that changes. A log gets a further one when a count has changed.
    """
    in_place = in_place and sys.stdout.isatty() and os.environ.get("TERM") != "dumb"
    began = shown_at = time.monotonic()
    shown, height = None, 0
    while True:
        start, over = time.monotonic(), is_over()
        facts = _facts(observer)
        # Ever more rarely, so that a run of a day leaves a log that can be read.
        due = start - shown_at >= min((start - began) / 10, _LONGEST_SILENCE_SECONDS)
        if in_place:
            height = _redraw(draw(), height, whole=over)
        elif over or (facts != shown and due):
            text = draw()
            gap = "\n" if shown is not None and "\n" in text else ""
            print(gap + text, flush=True)
            shown, shown_at = facts, start
        if over:
            return
        # A large session is drawn less often, so that watching takes a small part of a login node's core.
        time.sleep(max(_FRAME_SECONDS, 5 * (time.monotonic() - start)))
        observer.look()


def _facts(observer: Observer) -> object:
    """Returns that of which a change is worth a further page in a log."""
    state = observer.state
    jobs = [(job.number, job.state, len(job.nodes), observer.status_of(job)) for job in state.live_jobs]
    return state.state, dict(state.counts), jobs, [hold.kind for hold in state.holds.values()]


def _redraw(text: str, height: int, whole: bool) -> int:
    """Writes over the last picture, of `height` lines, and returns the new height.

    Lines that wrap or scroll away could not be written over, so only the last picture may have any.
    """
    columns, rows = shutil.get_terminal_size()
    back = f"\x1b[{height}F" if height else ""
    if whole:
        # A line that wraps clears only its first row, so all are cleared first: from the second row on,
        # since tmux keeps a screen in its history that is cleared from the top.
        sys.stdout.write(f"{back}\x1b[K\n\x1b[J\x1b[F{text}\n")
        sys.stdout.flush()
        return 0
    lines = _fitted(text, max(columns - 1, 8), max(rows - 1, 1))
    body = "".join(f"\x1b[K{line}\n" for line in lines) + "\x1b[J"
    # Wide characters could wrap all the same.
    sys.stdout.write(f"\x1b[?7l{back}{body}\x1b[?7h")
    sys.stdout.flush()
    return len(lines)


def _fitted(text: str, columns: int, rows: int) -> list[str]:
    """Fits text into the terminal.

    Long lines are folded. The tallest sections lose their last entries, so that the failures stay in view.
    """
    sections = [
        [textwrap.wrap(line, columns, subsequent_indent="    ") or [""] for line in section.split("\n")]
        for section in text.split("\n\n")
    ]
    while sum(len(entry) for section in sections for entry in section) + len(sections) - 1 > rows:
        if not (long := [section for section in sections if len(section) > _ENTRIES_KEPT]):
            break
        max(long, key=lambda section: sum(map(len, section))).pop()
    blocks = [[line for entry in section for line in entry] for section in sections]
    while len(blocks) > 2 and sum(map(len, blocks)) + len(blocks) - 1 > rows:
        del blocks[-2]
    return [line for block in blocks for line in (*block, "")][:-1][:rows]


def follow_output(observer: Observer, task: TaskState) -> None:
    """Copies the task's streams to this process's own, until the task has ended for good."""
    session, uid = observer.session, task.spec.uid
    targets = {"stdout": sys.stdout, "stderr": sys.stderr}
    readers = [(output.Reader(session, task, name), targets[name]) for name in output.streams(session, task)]
    attempts = task.attempts
    if reason := Waits(observer.census(), observer.config, time.time()).reason(task):
        print(printable(f"{task.path} waits: {reason.message}."), file=sys.stderr, flush=True)
    while True:
        # Looked at first: all that an ended task has written is then there to be read.
        over = task.state in FINAL
        if task.attempts:
            for reader, target in readers:
                while text := reader.read():
                    target.write(text)
                    target.flush()
        if over or observer.state.tasks.get(uid) is not task:  # A callback may have replaced it.
            return
        time.sleep(_OUTPUT_SECONDS)
        observer.look()
        if task.attempts > max(attempts, 1):
            print(
                printable(f"{task.path}: attempt {task.attempts} has started."), file=sys.stderr, flush=True
            )
        attempts = task.attempts
