"""Starts the pilot: `pilot SESSION_DIRECTORY JOB`, with a job's number or a successor's name.

What it prints goes to `pilot.log`.
"""

import asyncio
import contextlib
import logging
import resource
import shutil
import socket
from collections.abc import Callable, Sequence
from pathlib import Path

from ensemble import __version__
from ensemble.batch.base import Allocation, BatchError, NodeGrant
from ensemble.exceptions import EXIT_INCOMPLETE, Refused
from ensemble.journal.records import JobEnded, PilotStarted, SessionEnded
from ensemble.journal.writer import Superseded
from ensemble.model.cause import Cause
from ensemble.model.job import closing_seconds
from ensemble.model.states import DONE, FAILED
from ensemble.pilot import garbage_collection, signals, succession
from ensemble.pilot.clock import SteadyHost
from ensemble.pilot.controller import Controller
from ensemble.pilot.journal_keeper import HandOverFailed, JournalKeeper, await_submission
from ensemble.session import lifecycle, liveness, successors
from ensemble.session.config import Config
from ensemble.session.directory import Session
from ensemble.session.host import Host
from ensemble.session.ownership import SessionJournal
from ensemble.session.run_lists import fetch_outputs
from ensemble.text import shorten

Control = Callable[[SessionJournal, JournalKeeper, Allocation], None]
"""Runs a job's tasks until the core has recorded the job's end. The simulator in the tests has its own."""

_log = logging.getLogger(__name__)


def main(arguments: Sequence[str]) -> int:
    garbage_collection.collect_rarely()
    logging.basicConfig(level=logging.INFO, format="%(asctime)s pilot: %(message)s", datefmt="%F %T")
    signals.ignore_warnings()
    job = successors.named(arguments[1]) or int(arguments[1])
    return run_job(Session(Path(arguments[0]), SteadyHost()), job, _control)


def run_job(session: Session, job: int | successors.Successor, control: Control) -> int:
    """Takes the session over, has `control` run the job, sees to what follows it, and returns the exit status."""
    journal = SessionJournal(session)
    journal.summarizes_commits = False  # Its start and its successor's submission must not wait for that.
    try:
        if not (number := job if isinstance(job, int) else succession.take_over(journal, job)):
            return 0
        # Only now, since the end of the log is quoted as the last words of a job that has died.
        _log.info("Ensemble %s starts on %s", __version__, socket.gethostname())
        await_submission(journal, number)
        if number <= len(journal.state.jobs):
            session = journal.session = session.for_job(journal.state.jobs[number - 1])
        config = session.config()
        allocation = _allocation(config, session.host)
        make_room_for(1 if config.rehearsal else len(allocation.nodes))
        succession.queue_successor(journal, config, number)
        now = session.host.time()
        deadline, allocated = (
            _deadline(config, allocation, now),
            allocation.started if config.job.min_minutes else None,
        )
        started = PilotStarted(now, session.host.name(), deadline, allocated, job=number)
        keeper = JournalKeeper(journal, started)
        fault = _run(journal, keeper, allocation, control)
        if link := keeper.link:
            cause, journal = keeper.report_end(fault), link.journal
            if fault or not keeper.is_whole:
                return EXIT_INCOMPLETE
            link.depart(cause)
            _prevent_restart(journal, number, cause)
            if journal.state.ended is None:
                _log.info("the job has ended, and the session goes on")
                return EXIT_INCOMPLETE if cause else 0
        elif fault or not keeper.is_whole:
            return EXIT_INCOMPLETE
        _afterwards(journal, config)
        _leave_summary(journal, number)
        if not link:
            _prevent_restart(journal, number, journal.state.jobs[number - 1].cause)
    except Superseded:
        _log.error("this pilot was taken for dead, or its session was moved; it has ended its tasks")
        return EXIT_INCOMPLETE
    except (Refused, BatchError, OSError) as error:
        _log.error("%s", error)
        return EXIT_INCOMPLETE
    finally:
        successors.cancel_needless(session, journal.state)
    _log.info("the job has ended, and the session is %s", journal.state.state)
    return 0 if journal.state.state == DONE else EXIT_INCOMPLETE


def _control(journal: SessionJournal, keeper: JournalKeeper, allocation: Allocation) -> None:
    asyncio.run(Controller(journal.session, keeper.state, keeper, allocation).run())
    if keeper.link:
        signals.ignore_endings()


def _run(
    journal: SessionJournal, keeper: JournalKeeper, allocation: Allocation, control: Control
) -> Cause | None:
    """Runs the job, and returns the pilot's own fault, if it has met one. Either way no task is left."""
    session = journal.session
    try:
        control(journal, keeper, allocation)
    except (Superseded, HandOverFailed):
        raise
    except Exception as error:
        _log.exception("a fault in the pilot")
        what = shorten(f"{type(error).__name__}: {error}", 300)
        cause = Cause(
            "pilot", f"the pilot met an error of its own ({what}). Please report it, with {session.log}"
        )
        if not (keeper.has_ended or keeper.link):
            keeper.append([SessionEnded(now := session.host.time(), FAILED, cause), JobEnded(now, cause)])
            successors.cancel(session, journal.state, successors.usable(session, journal.state))
        keeper.finish()
        return cause
    return None


def _afterwards(journal: SessionJournal, config: Config) -> None:
    """Submits the next job, or fetches the outputs, where that is not left to a client."""
    session, state = journal.session, journal.state
    if state.continues:
        if config.job.submit_from_jobs and config.job.max_submitted != 1:
            lifecycle.submit_next_job(journal, state.jobs[-1])
        else:
            lifecycle.leave_to_others(journal, state.jobs[-1])
    elif config.outputs and not liveness.has_live_client(session):
        for warning in fetch_outputs(session, config.outputs, state):
            _log.warning("%s", warning)


def _prevent_restart(journal: SessionJournal, number: int, cause: Cause | None) -> None:
    """Keeps a site from requeueing this job. It would run nothing, and jobs that are behind it would wait for that."""
    handle = journal.state.jobs[number - 1].handle
    if handle and cause and cause.kind in ("preempted", "node_lost"):
        journal.session.host.systems[handle.system].prevent_restart(handle)


def _leave_summary(journal: SessionJournal, number: int) -> None:
    """Brings a large session's summary up to the job's end, which can take seconds."""
    session = journal.session
    if journal.can_summarize:
        files = session.job_files(journal.state.jobs[number - 1].directory)
        with contextlib.suppress(OSError):
            session.host.disk.write_whole(files.finished_file, b"")
        journal.update_summary()


def _deadline(config: Config, allocation: Allocation, now: float) -> float | None:
    """Returns when the pilot has to stop its tasks."""
    deadline = allocation.deadline or (now + 60 * config.job.minutes if config.job.minutes else None)
    if deadline and config.job.system != "local":
        deadline -= closing_seconds(deadline - now)
    return deadline


def _allocation(config: Config, host: Host) -> Allocation:
    if config.rehearsal:
        return Allocation({f"node{number}": NodeGrant() for number in range(1, config.job.nodes + 1)})
    system = host.systems[config.job.system]
    # One failed reply must not cost a job that has waited for hours.
    for pause in (1, 3, 9):
        try:
            return system.allocation(config.job.launch_node)
        except BatchError as error:
            if not shutil.which(system.program):
                raise Refused(f"{error}. {system.title}'s commands are not on PATH; check `setup`") from None
            _log.warning("%s does not describe the job yet: %s", system.title, error)
            host.sleep(pause)
    return system.allocation(config.job.launch_node)


def make_room_for(workers: int) -> None:
    """Raises the limit on open files to what so many workers' connections need."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = workers + 100
    if hard != resource.RLIM_INFINITY and hard < needed:
        raise Refused(f"{workers} nodes need {needed} open files, and the limit is {hard} (`ulimit -Hn`)")
    if soft != resource.RLIM_INFINITY and soft < needed:
        resource.setrlimit(resource.RLIMIT_NOFILE, (needed, hard))
