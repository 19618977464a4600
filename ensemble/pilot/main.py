"""Starts the pilot: `pilot SESSION_DIRECTORY EPOCH`. What it prints goes to `pilot.log`."""

import asyncio
import logging
import resource
import shutil
import socket
import time
from collections.abc import Sequence
from pathlib import Path

from ensemble import __version__
from ensemble.batch.base import Allocation, BatchError, NodeGrant
from ensemble.batch.registry import SYSTEMS
from ensemble.exceptions import EXIT_INCOMPLETE, Refused
from ensemble.journal.file import JournalReader
from ensemble.journal.records import SessionEnded
from ensemble.journal.state import SessionState
from ensemble.model.cause import Cause
from ensemble.model.states import DONE, FAILED
from ensemble.pilot import garbage_collection, signals
from ensemble.pilot.controller import Controller
from ensemble.pilot.journal_writer import PilotJournalWriter, Superseded
from ensemble.session import liveness, submission
from ensemble.session.config import Config
from ensemble.session.directory import Epoch, Session
from ensemble.session.transfer import fetch_outputs
from ensemble.text import shorten

_log = logging.getLogger(__name__)


def main(arguments: Sequence[str]) -> int:
    garbage_collection.collect_rarely()
    logging.basicConfig(level=logging.INFO, format="%(asctime)s pilot: %(message)s", datefmt="%F %T")
    _log.info("Ensemble %s starts on %s", __version__, socket.gethostname())
    signals.ignore_warnings()
    session = Session(Path(arguments[0]))
    epoch = session.epoch(int(arguments[1]))
    try:
        # Unless the job is noted, nobody could tell that this pilot is alive.
        while epoch.job() is None:
            if not liveness.is_being_submitted(epoch) and epoch.job() is None:
                raise Refused(
                    "the client ended before it had noted this job; `ensemble resume` starts another"
                )
            time.sleep(0.02)
        reader = JournalReader(session.journal)
        state = SessionState(reader.read())
        # The batch system may have started the job a second time, or after the client had given it up.
        if state.started or state.ended or session.last_epoch().number != epoch.number:
            raise Refused("this session has been run, or closed, already")
        allocation = _allocation(session.config())
        make_room_for(1 if session.config().rehearsal else len(allocation.nodes))
        if not _run(session, epoch, state, PilotJournalWriter(session, reader.offset), allocation):
            return EXIT_INCOMPLETE
        _afterwards(session, epoch, state)
    except (Refused, BatchError, OSError, Superseded) as error:
        _log.error("%s", error)
        return EXIT_INCOMPLETE
    _log.info("the session has ended: %s", state.state)
    return 0 if state.state == DONE else EXIT_INCOMPLETE


def _run(
    session: Session, epoch: Epoch, state: SessionState, journal: PilotJournalWriter, allocation: Allocation
) -> bool:
    """Runs the session. Returns False if the journal does not say what `state` says. Either way no task is left."""
    try:
        asyncio.run(Controller(session, epoch, state, journal, allocation).run())
    except Superseded:
        raise
    except Exception as error:
        _log.exception("a fault in the pilot")
        what = shorten(f"{type(error).__name__}: {error}", 300)
        message = f"the pilot met an error of its own ({what}). Please report it, with {session.log}"
        if not journal.has_ended:
            journal.append([SessionEnded(time.time(), FAILED, Cause("pilot", message))])
        journal.finish()
        return False
    return journal.is_whole


def _afterwards(session: Session, epoch: Epoch, state: SessionState) -> None:
    """Submits the next job, or fetches the outputs, where that is not left to a client."""
    config = session.config()
    if state.continues:
        if config.job.submit_from_jobs:
            submission.submit_next_job(session, epoch)
    elif config.outputs and not liveness.has_live_client(session):
        for warning in fetch_outputs(session, config.origin, config.outputs):
            _log.warning("%s", warning)


def _allocation(config: Config) -> Allocation:
    if config.rehearsal:
        return Allocation({f"node{number}": NodeGrant() for number in range(1, config.job.nodes + 1)})
    system = SYSTEMS[config.job.system]
    # One failed reply must not cost a job that has waited for hours.
    for pause in (1, 3, 9):
        try:
            return system.allocation(config.job.launch_node)
        except BatchError as error:
            if not shutil.which(system.program):
                raise Refused(f"{error}. {system.title}'s commands are not on PATH; check `setup`") from None
            _log.warning("%s does not describe the job yet: %s", system.title, error)
            time.sleep(pause)
    return system.allocation(config.job.launch_node)


def make_room_for(workers: int) -> None:
    """Raises the limit on open files to what so many workers' connections need."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = workers + 100
    if hard != resource.RLIM_INFINITY and hard < needed:
        raise Refused(f"{workers} nodes need {needed} open files, and the limit is {hard} (`ulimit -Hn`)")
    if soft != resource.RLIM_INFINITY and soft < needed:
        resource.setrlimit(resource.RLIMIT_NOFILE, (needed, hard))
