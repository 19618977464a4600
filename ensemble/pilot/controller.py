"""Runs the pilot's loop: gathers events, gives them to the core, and carries out what it answers."""

import asyncio
import contextlib
import logging
import os
import signal
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ensemble.batch.base import Allocation
from ensemble.coordinator.core.policy import Policy
from ensemble.coordinator.inbox import Inbox
from ensemble.exceptions import Refused
from ensemble.journal.records import (
    RECORD_TYPES,
    CallbackDue,
    DeadlineChanged,
    JobClosing,
    PipelineEnded,
    TaskEnded,
    TaskStarted,
)
from ensemble.journal.state import SessionState
from ensemble.launching import task_launch
from ensemble.model.attempt import AttemptEnd
from ensemble.model.cause import Cause
from ensemble.model.task import TaskSpec
from ensemble.pilot import causes, heartbeat, moving_aside, signals
from ensemble.pilot.attempts import Attempts
from ensemble.pilot.clock import by_the_computers_clock
from ensemble.pilot.core import events
from ensemble.pilot.core.decisions import PilotCore
from ensemble.pilot.job_watch import JobWatch
from ensemble.pilot.journal_keeper import COMMIT_SECONDS, JournalKeeper
from ensemble.pilot.program_lookups import ProgramLookups
from ensemble.pilot.staging_pool import StagingPool
from ensemble.pilot.startup import Ready, StartFailed, Startup
from ensemble.pilot.subprocesses import Subprocesses
from ensemble.pilot.task_deadline import TaskDeadline
from ensemble.session.directory import Session
from ensemble.session.messages import Cancel, Request
from ensemble.worker import files, process_tags
from launch_methods import mps

if TYPE_CHECKING:
    from ensemble.pilot.link_threads import LinkThreads

_AMPLE_WORK, _COMMIT_PAUSE_SECONDS = 200, 0.025
"""With more tasks ahead than this, no core idles while a client waits, so commits are this far apart."""
_SMALL_RUN_COMMIT_SECONDS = 0.05
"""Less than a command takes to start, so that whoever has seen a task's file finds that task in `inspect`."""
_INBOX_SECONDS = 0.5
_IDLE_COMMIT_SECONDS = 1
"""Without records, a commit is only for the sign of life."""
_ONLY_RECORDED = frozenset({TaskStarted, TaskEnded})
"""Most actions are these, so they are spared the other questions."""
_ENDINGS = frozenset({events.StopRequested, JobClosing})
_log = logging.getLogger(__name__)


class Controller:
    """Connects the core to the journal, the workers, the staging threads, the inbox and signals."""

    def __init__(
        self, session: Session, state: SessionState, journal: JournalKeeper, allocation: Allocation
    ) -> None:
        self._session, self._journal, self._allocation = session, journal, allocation
        self._job = job = state.jobs[-1]
        self._files = session.job_files(job.directory)
        self._config = config = session.config()
        self._local = config.job.system == "local"
        self._host = session.host
        self._job_watch = JobWatch(
            session.host,
            config.job,
            allocation.deadline,
            job.deadline,
            self._post,
            self._end_cause,
            allocation.preemption,
        )
        self._task_deadline = TaskDeadline(self._files.deadline_file)
        variables = task_launch.session_variables(
            config.sid or session.name,
            str(session.directory),
            config.resource,
            self._job_watch.deadline,
            str(self._files.deadline_file),
        )
        if config.mps:
            variables |= mps.variables(self._files.mark)
        # With the path, since a copy of a session may run beside the original.
        tag = process_tags.of_job(f"{session.directory.resolve()} {config.created}", job.number)
        self._link_threads: LinkThreads | None = None
        self._ready: Ready | None = None
        self._committing = threading.Lock()
        self._core = self._new_core(state)
        self._staging_pool = StagingPool(session, config.origin, self._on_staged)
        self._inbox = Inbox(session, state.answered, config.ends_with_client)
        self._attempts = Attempts(
            session,
            config,
            list(allocation.nodes),
            tag,
            variables,
            self._post,
            self._step,
            self._job_watch,
            state,
        )
        self._programs = ProgramLookups(self._files.programs, session.host)
        self._subprocesses = Subprocesses(tag)
        self._events: list[events.Event] = []
        self._next_step: asyncio.Handle | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._may_step = True
        self._has_ended, self._answer_due = asyncio.Event(), asyncio.Event()
        self._has_records, self._commit_due = asyncio.Event(), asyncio.Event()

    def _new_core(self, state: SessionState) -> PilotCore:
        config = self._config
        if self._journal.link:
            from ensemble.pilot.core.pooled import PooledCore  # Most pilots are spared the import.

            return PooledCore(state, self._journal.link.policy)
        return PilotCore(
            state,
            Policy(
                config.on_failure,
                config.idle_seconds,
                config.max_allocations,
                not self._local,
                config.keeps_open,
                config.max_failures,
            ),
        )

    async def run(self) -> None:
        """Runs the job until it has ended, and then ends the pilot's subprocesses."""
        loop = asyncio.get_running_loop()
        for number in signals.ENDING:
            loop.add_signal_handler(number, self._on_signal, number)
        # Before the first task can start: the user may have canceled while the job was being started.
        self._read_inbox()
        self._follow_the_session()
        work = (
            self._finish(),
            self._job_watch.run(),
            self._follow_the_clock(),
            self._start_up(),
            self._poll_inbox(),
            self._commit_journal(),
            self._watch_batch_script(),
            _raise_callback_errors(),
        )
        jobs = [asyncio.create_task(job) for job in work]
        beating = heartbeat.beating(self._files.pilot_heartbeat, self._attempts.connections.beat_seconds)
        try:
            # Flux ends a job that loses the pilot's node, and the workers would take `flux cancel` for that.
            is_watched = self._local or ((own := self._job.handle) is not None and own.system == "flux")
            with contextlib.nullcontext() if is_watched else beating:
                while not jobs[0].done():
                    await asyncio.wait(
                        [job for job in jobs if not job.done()], return_when=asyncio.FIRST_COMPLETED
                    )
                    for job in filter(asyncio.Task.done, jobs):
                        job.result()  # A fault in any of them must end the pilot, not leave it waiting.
        finally:
            self._may_step = False
            for job in jobs:
                job.cancel()
            wait_for_workers = self._attempts.workers_need_time
            self._attempts.connections.close()
            with contextlib.suppress(OSError):
                self._files.contact.unlink()
            self._subprocesses.end_all(wait_for_workers)
            self._programs.close()
            if self._link_threads:
                self._link_threads.stop()

    def _follow_the_session(self) -> None:
        if link := self._journal.link:
            from ensemble.pilot.link_threads import LinkThreads  # Only a job of a pool needs it.

            self._attempts.follow(link.journal.state)
            self._link_threads = LinkThreads(link, self._post)

    def _hand_over(self) -> None:
        """Goes on as one job among others."""
        from ensemble.pilot.core.pooled import PooledCore

        with self._committing:
            link = self._journal.hand_over()
        self._core = PooledCore.continuing(self._core, link.policy)
        self._follow_the_session()

    def _step(self, news: Sequence[events.Event] = ()) -> None:
        """Gives the core all that has been posted, and then the `news`, and carries out its answer."""
        if not self._may_step:
            return
        self._may_step = False  # It stays so after a fault, which ends the pilot only some rounds later.
        batch = [*self._job_watch.standstill_events(), *self._events, *news]
        self._events.clear()
        for handle in (self._next_step, self._timer):
            if handle:
                handle.cancel()
        self._next_step = self._timer = None
        self._perform(self._core.step(self._host.time(), batch))
        if self._core.has_ended:
            self._has_ended.set()
            return
        if (due := self._core.next_timer) is not None:
            self._timer = asyncio.get_running_loop().call_later(due - self._host.time(), self._step)
        self._may_step = True

    async def _finish(self) -> None:
        await self._has_ended.wait()
        self._journal.finish()

    async def _start_up(self) -> None:
        startup = Startup(
            self._session, self._job, self._config, self._attempts.connections, self._subprocesses
        )
        try:
            link, state = self._journal.link, self._core.state
            ready = await startup.run(
                self._allocation, link.expected if link else state.examples(), state.jobs
            )
        except StartFailed as error:
            self._job_watch.hold(self._post, events.StopRequested(error.cause))
        except (Refused, OSError, RuntimeError) as error:  # The last, for want of a thread.
            failure = events.StopRequested(Cause("pilot", f"the pilot could not start: {error}"))
            self._job_watch.hold(self._post, failure)
        else:
            _log.info("ready, with nodes: %d, launch method: %s", len(ready.site.nodes), ready.method.name)
            self._post(*ready.events)
            self._attempts.begin(ready)
            self._ready = ready

    def _release_nodes(self, action: events.ReleaseNodes) -> None:
        from ensemble.pilot.node_releases import NodeReleases  # Only a job of a pool needs it.

        if self._ready:
            system, nodes = self._host.systems[self._config.job.system], list(self._allocation.nodes)
            NodeReleases(system, self._job.handle, nodes, self._ready, self._attempts, self._post).release(
                action
            )

    async def _follow_the_clock(self) -> None:
        """Keeps the tasks' deadline true to the computer's clock, if that is set."""
        while True:
            self._tell_deadline()
            await asyncio.sleep(1)

    def _tell_deadline(self) -> None:
        if self._task_deadline.update(by_the_computers_clock(self._job_watch.deadline, self._host)):
            self._attempts.update_variables(self._task_deadline.variables)

    async def _poll_inbox(self) -> None:
        takes_calls = self._config.ends_with_client
        pause = 0.003 if takes_calls else _INBOX_SECONDS
        while self._journal.link is None:
            # Most callbacks return at once, and a pipeline stands still until the answer is read.
            eager = await _await_and_clear(self._answer_due, pause)
            longest = 0.1 if takes_calls or self._core.awaits_client else _INBOX_SECONDS
            pause = 0.003 if eager else min(1.3 * pause, longest)
            self._read_inbox()

    def _read_inbox(self) -> None:
        if news := [] if self._journal.link else self._inbox.news():
            self._post(*news)
        if any(map(_cancels_the_session, news)):
            self._attempts.limit_shutdown()

    async def _commit_journal(self) -> None:
        while True:
            if self._journal.is_whole:
                self._has_records.clear()
                await _await_and_clear(self._has_records, _IDLE_COMMIT_SECONDS)
            if not self._journal.is_whole:
                is_ample = self._core.state.unfinished > _AMPLE_WORK
                await _await_and_clear(
                    self._commit_due, COMMIT_SECONDS if is_ample else _SMALL_RUN_COMMIT_SECONDS
                )
            if not self._journal.is_due:
                continue
            try:
                await asyncio.to_thread(self._commit)
            except RuntimeError:  # No thread is to be had under the process limit.
                self._commit()
            if self._journal.problem:
                self._post(events.StopRequested(self._journal.problem))
            if self._core.state.unfinished > _AMPLE_WORK or self._journal.link:
                await asyncio.sleep(_COMMIT_PAUSE_SECONDS)

    def _commit(self) -> None:
        with self._committing:
            self._journal.commit()

    async def _watch_batch_script(self) -> None:
        """Watches for the end of the batch script, which others take for the end of the pilot."""
        shell, job = os.getppid(), self._job.handle
        while True:
            await asyncio.sleep(_INBOX_SECONDS)
            if os.getppid() != shell:
                self._journal.check_ownership()
                if job and job.system != "local":
                    message = "the batch script's shell was killed, which ends the job"
                    self._post(events.StopRequested(Cause("pilot", message)))

    def _post(self, *news: events.Event) -> None:
        self._events += news
        if self._next_step is None:
            self._next_step = asyncio.get_running_loop().call_soon(self._step)
        if not _ENDINGS.isdisjoint(map(type, news)):
            self._attempts.limit_shutdown()

    def _perform(self, actions: list[events.Action]) -> None:
        """Writes the records among the actions, and then carries out the others.

        No task is started once the journal could not be written.
        """
        was_writable = self._journal.problem is None
        others = [action for action in actions if type(action) not in _ONLY_RECORDED]
        records: list[Any] = [action for action in actions if type(action) in RECORD_TYPES]
        if records:
            self._has_records.set()
            if self._journal.append(records):
                self._commit_due.set()
        if (problem := self._journal.problem) and (was_writable or events.StartTask in map(type, others)):
            self._post(events.StopRequested(problem))
        sent: list[TaskSpec] = []
        for action in others:
            if type(action) is events.StartTask and not problem:
                self._attempts.start(action)
                sent.append(action.task.spec)
            elif type(action) is events.PrefetchTask and not problem:
                self._attempts.prefetch(action)
                sent.append(action.task.spec)
            elif isinstance(action, events.StartTask):
                self._post(events.TaskExited(action.task.spec.uid, AttemptEnd(cause=problem)))
            elif isinstance(action, events.PrefetchTask):
                self._post(events.TaskReturned(action.task.spec.uid))
            elif isinstance(action, events.StageFiles):
                self._staging_pool.stage(action)
            elif isinstance(action, events.MoveAside) and problem:
                self._post(events.MovedAside(0))
            elif isinstance(action, events.MoveAside):
                refreshes = self._attempts.refreshes
                moving_aside.start(
                    self._session, self._core.state, self._journal, refreshes, action, self._post
                )
            elif isinstance(action, CallbackDue):
                self._answer_due.set()
            elif isinstance(action, PipelineEnded) and self._config.ends_with_client:
                self._answer_due.set()  # Results lead to further calls.
            elif isinstance(action, events.StopTask) and action.uid in self._staging_pool:
                self._staging_pool.stop(action.uid)
            elif isinstance(action, events.StopTask):
                self._attempts.stop(action.uid)
            elif isinstance(action, events.ReadDeadline):
                self._job_watch.read_deadline()
            elif isinstance(action, DeadlineChanged):
                self._tell_deadline()
            elif isinstance(action, events.ReleaseNodes):
                self._release_nodes(action)
            elif isinstance(action, events.HandOver):
                self._hand_over()
        self._attempts.flush()
        self._programs.note(sent)

    def _on_staged(self, staged: events.Staged) -> None:
        # The copy may have been bound for another disk, and one that failed may have been removed again.
        if staged.errno and staged.errno in files.FULL:
            place = self._session.shared
            if Path(os.path.normpath(staged.target)).is_relative_to(place) or files.lack_of_space(str(place)):
                self._post(events.StopRequested(causes.no_room(place, os.strerror(staged.errno))))
        self._post(staged)

    def _on_signal(self, number: signal.Signals) -> None:
        cause = self._end_cause(number)
        _log.warning("got %s", number.name)
        self._post(events.StopRequested(cause))

    def _end_cause(self, number: signal.Signals | None = None) -> Cause:
        """Returns why the job is being ended. A worker that has found the pilot silent cancels it too."""
        if self._files.is_lost():
            return signals.PILOT_GIVEN_UP
        deadline = None if self._local else by_the_computers_clock(self._job_watch.deadline, self._host)
        return signals.cause(number, deadline, self._session.log)


def _cancels_the_session(event: events.Event) -> bool:
    return isinstance(event, Request) and isinstance(event.message, Cancel) and event.message.uids is None


async def _await_and_clear(event: asyncio.Event, seconds: float) -> bool:
    """Waits at most so long for the event, and returns whether it has come. `wait_for` would make a task each time."""
    loop = asyncio.get_running_loop()
    timer = loop.call_later(seconds, event.set)
    await event.wait()
    timer.cancel()
    event.clear()
    return loop.time() < timer.when()


async def _raise_callback_errors() -> None:
    """Raises what a callback of the loop raises. asyncio would only log it, and a task would wait for ever."""
    loop = asyncio.get_running_loop()
    fault: asyncio.Future[None] = loop.create_future()

    def handle(_: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        if "handle" in context and isinstance(context.get("exception"), Exception) and not fault.done():
            fault.set_exception(context["exception"])
        else:
            loop.default_exception_handler(context)

    loop.set_exception_handler(handle)
    await fault
