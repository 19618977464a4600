"""Shows progress on stderr: a live display on a terminal, plain lines anywhere else."""

import os
import sys
import time
from collections.abc import Callable
from functools import cached_property
from typing import IO, TYPE_CHECKING, cast

from ensemble import terminal
from ensemble.batch.base import JobStatus
from ensemble.journal import records
from ensemble.journal.jobs import Job
from ensemble.journal.state import SessionState
from ensemble.model.job import JobHandle
from ensemble.model.states import FAILED
from ensemble.session.directory import Session
from ensemble.text import count, printable
from ensemble.views import phrases, pool_phrases

if TYPE_CHECKING:
    from rich.progress import Progress as Bar

    from ensemble.views.job_news import JobNews

_FAILURES_SHOWN = 10
_MISSED_POLLS_TOLERATED = 3
_JOB_NEWS = (
    records.Notice,
    records.PoolHeld,
    records.JobSubmitted,
    records.NodesReady,
    records.NodesReleased,
    records.JobEnded,
)


class Progress:
    """Tells the user how a run goes: its jobs, its warnings, its first failures and its counts of tasks."""

    def __init__(self, session: Session, state: SessionState) -> None:
        self._session, self._state = session, state
        self._job = JobHandle("local", "")
        self._named = False
        self._bar: Bar | None = None
        self._queue = self._counts = self._idle_at = ""
        self._began = self._last_line = time.monotonic()
        self._missed_polls = self._retries = 0

    def __enter__(self) -> "Progress":
        if not self._named:
            self._named = True
            self.say(f"Session {self._session.directory}")
        if terminal.Messages(sys.stderr).isatty() and os.environ.get("TERM") != "dumb":
            self._bar = _live_bar()
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar:
            self._bar.stop()
            self._bar = None

    def job(self, job: JobHandle) -> None:
        if job != self._job:
            self._job, self._queue = job, ""
            if job.system != "local":
                self.say(
                    f"Submitted {phrases.job(job)} for {phrases.request(self._session.config(), job.nodes)}."
                )

    def jobs(self, status_of: Callable[[Job], JobStatus | None]) -> None:
        """Does for the live jobs of a session with pools what `job` and `job_status` do for a single one."""
        self._news.look(status_of)

    @cached_property
    def _news(self) -> "JobNews":
        from ensemble.views.job_news import JobNews

        return JobNews(self._state, self.say)

    def say(self, line: str) -> None:
        if self._bar:
            self._bar.console.print(
                printable(line), markup=False, highlight=False, emoji=False, soft_wrap=True
            )
        else:
            terminal.say(line)

    def job_status(self, status: JobStatus | None) -> None:
        self._missed_polls = 0 if status else self._missed_polls + 1
        if self._missed_polls == _MISSED_POLLS_TOLERATED:
            self.say(f"warning: no usable answer about {phrases.job(self._job)}; still trying.")
        if (
            status
            and status.phase == "queued"
            and self._job.system != "local"
            and (line := phrases.queue(status)) != self._queue
        ):
            self._queue = line
            self.say(f"{time.strftime('%H:%M:%S')} {line}")

    def note(self, record: records.Record) -> None:
        if type(record) is records.TaskStarted or (
            type(record) is records.TaskEnded and record.state != FAILED
        ):
            return  # Nearly all are these.
        if self._state.pools and isinstance(record, _JOB_NEWS):
            self._news.note(record)
        elif isinstance(record, records.Notice | records.NodeLost):
            self.say(f"warning: {record.message}")
        elif isinstance(record, records.NodesReady) and self._job.system != "local":
            self.say(f"{time.strftime('%H:%M:%S')} Running on {count(len(record.nodes), 'node')}.")
        elif isinstance(record, records.TaskEnded) and self._state.counts[FAILED] <= _FAILURES_SHOWN:
            if record.state == FAILED and (task := self._state.tasks[record.uid]).cause:
                self.say(f"FAILED {task.path}: {phrases.cause(task.cause)}")
        elif isinstance(record, records.TaskRetried) and record.end.cause and self._retries < _FAILURES_SHOWN:
            self._retries += 1
            self.say(f"Trying {self._state.tasks[record.uid].path} again: {phrases.cause(record.end.cause)}")
        elif isinstance(record, records.JobIdle) and (until := self._state.idle_until):
            self._note_idleness(until - record.time)
        elif isinstance(record, records.PipelineEnded) and record.cause:
            self.say(f"FAILED {self._state.pipelines[record.pipeline].name}: {record.cause.message}")

    def _note_idleness(self, seconds: float) -> None:
        state, counts = self._state, phrases.counts(self._state)
        if state.pools and counts == self._idle_at:  # Each new coordinator finds that anew.
            return
        self._idle_at, self._counts = counts, pool_phrases.in_brief(state)
        self.say(f"{time.strftime('%H:%M:%S')} {self._counts}")
        self.say(f"{phrases.idle(self._session, state, seconds)}, or Ctrl-C")

    def tick(self) -> None:
        """Updates the live display, or prints the counts if they have changed and a line is due."""
        state, now = self._state, time.monotonic()
        has_begun = state.started is not None if state.pools else bool(state.nodes)
        if state.pools:
            counts = pool_phrases.in_brief(state)
        elif has_begun:
            counts = phrases.counts(state)
        elif self._queue and not state.started:
            counts = self._queue
        else:
            counts = "starting"
        if self._bar:
            finished = len(state.tasks) - state.unfinished
            self._bar.update(
                self._bar.task_ids[0], total=len(state.tasks), completed=finished, description=counts
            )
        # Ever more rarely, so that a run of a day leaves a log that can be read.
        elif has_begun and counts != self._counts and now - self._last_line >= self._pause(now):
            self._counts, self._last_line = counts, now
            self.say(f"{time.strftime('%H:%M:%S')} {counts}")

    def _pause(self, now: float) -> float:
        return min(max(1, (now - self._began) / 10), 120) if self._counts else 0


def _live_bar() -> "Bar":
    from rich import progress
    from rich.console import Console

    columns = (progress.SpinnerColumn(), progress.BarColumn(24), progress.TimeElapsedColumn())
    text = progress.TextColumn("{task.description}", markup=False)
    # Another thread's bar may have redirected it.
    stderr = getattr(sys.stderr, "rich_proxied_file", sys.stderr)
    console = Console(file=cast("IO[str]", terminal.Messages(stderr)))
    # Redirecting stdout would send what a script prints to stderr.
    bar = progress.Progress(
        *columns,
        text,
        console=console,
        transient=True,
        redirect_stdout=terminal.Messages(sys.stdout).isatty(),
    )
    bar.add_task("starting", total=None)
    bar.start()
    return bar
