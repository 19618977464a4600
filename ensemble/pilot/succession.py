"""Lets a job that was queued ahead take the place of the one before it, and queues a running job's own successor."""

import logging

from ensemble.batch.base import BatchError
from ensemble.session import lifecycle, submission, successors
from ensemble.session.config import Config
from ensemble.session.monitor import Monitor
from ensemble.session.ownership import SessionJournal
from ensemble.session.successors import Successor

_PATIENCE_SECONDS = 180
"""How long a successor holds its nodes while there is no word that the job before it is gone."""
_log = logging.getLogger(__name__)


def take_over(journal: SessionJournal, successor: Successor) -> int:
    """Makes this successor the session's next job, and returns its number. Returns 0 if it is not needed."""
    session, state, host = journal.session, journal.state, journal.session.host
    monitor, deadline, pause = Monitor(journal), host.monotonic() + _PATIENCE_SECONDS, 0.2
    while True:
        journal.read_all()
        usable = successors.usable(session, state)
        # Another process may have made it a job meanwhile, and then have removed its files.
        journal.read_all()
        if job := next((job for job in state.jobs if job.directory == successor.directory), None):
            return job.number
        if successor not in usable:
            _log.info("a job that was queued ahead has started, and is not needed")
            return 0
        monitor.poll(at_once=True)
        if monitor.liveness.is_gone and _try_to_follow(monitor, successor):
            continue
        if host.monotonic() > deadline:
            _log.warning("there is no word that the job before this one has left the batch system")
            if monitor.liveness.status:  # The later ones would start too early as well, each in turn.
                successors.cancel(session, state, [each for each in usable if each >= successor])
            return 0
        host.sleep(pause := min(1.5 * pause, 10))


def _try_to_follow(monitor: Monitor, successor: Successor) -> bool:
    """Closes the job that is gone, and follows it if the session goes on. Returns whether the state has changed."""
    journal, state = monitor.journal, monitor.state
    last, applied = state.jobs[-1], state.applied
    lifecycle.close_dead_job(monitor, may_go_on=True)
    lifecycle.answer_requests(journal)
    try:
        if handle := successors.handle_of(journal.session, successor):
            lifecycle.go_on_in(journal, last, successor, handle)
    except BatchError as error:
        _log.warning("the id of this job is not known yet: %s", error)
    return state.applied != applied


def queue_successor(journal: SessionJournal, config: Config, number: int) -> None:
    """Queues a successor for the job whose pilot is about to start, unless that is left to the client."""
    state, job = journal.state, journal.state.jobs[-1]

    def is_starting() -> bool:
        is_own = not state.pools and state.job is job and job.number == number
        return is_own and job.started is None and job.ended is None

    if config.job.submit_from_jobs and job.handle and is_starting():
        notices = submission.queue_successors(journal, config, job.handle)
        if notices:
            journal.commit(lambda: notices if is_starting() else [])
