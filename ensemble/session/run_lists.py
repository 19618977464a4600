"""Stages the two lists that belong to the run and to no task: `shared_data` and `outputs`."""

import contextlib
import fcntl
import threading
import time
from collections.abc import Sequence, Set
from typing import Literal

from ensemble.journal.state import SessionState
from ensemble.model.task import Transfer
from ensemble.session.config import Config
from ensemble.session.directory import Session
from ensemble.session.rehearsal_files import rehearsal_files_of
from ensemble.session.transfer import Staging, bases, locate
from ensemble.session.unlogged_staging import Unlogged


def share(
    session: Session, config: Config, stop: threading.Event, known: Sequence[Transfer] = ()
) -> list[str]:
    """Copies `shared_data`, and returns the problems. Of the `known` entries, only what the user has changed."""
    where = bases(session, config.origin)
    # The tasks may well have all that they need of an entry whose source is gone.
    gone = {each for each in known if not locate(each.source, where).exists()}
    unlogged = None
    if known and not config.logs_staging:
        unlogged = Unlogged(first_used=config.created, whole=frozenset(known))
    turn = str(time.time_ns())
    return _stage_for_run("shared_data", config.shared_data, session, config, turn, stop, unlogged, gone)


def fetch_outputs(session: Session, outputs: Sequence[Transfer], state: SessionState) -> list[str]:
    """Copies those of a run's `outputs` that are there, and returns a warning for each of the others."""
    config = session.config()
    unlogged = None if config.logs_staging else Unlogged()
    # A job that is kept open can be given more work after they have been fetched.
    turn = ".".join(map(str, (len(state.jobs), state.revisions, state.submissions))).removesuffix(".0.0")
    problems = _stage_for_run("outputs", outputs, session, config, turn, threading.Event(), unlogged)
    return [f"outputs: {problem}." for problem in problems]


def _stage_for_run(
    kind: Literal["shared_data", "outputs"],
    transfers: Sequence[Transfer],
    session: Session,
    config: Config,
    turn: str,
    stop: threading.Event,
    unlogged: Unlogged | None,
    left_out: Set[Transfer] = frozenset(),
) -> list[str]:
    if not transfers:
        return []
    log, rehearsal = session.staging_logs / kind, rehearsal_files_of(session, config)
    where = bases(session, config.origin)
    with contextlib.ExitStack() as stack:
        # The pilot and any number of clients can get here at once. Some file systems have no locks.
        with contextlib.suppress(OSError):
            log.parent.mkdir(exist_ok=True)
            fcntl.flock(stack.enter_context(log.with_suffix(".lock").open("a")), fcntl.LOCK_EX)
        problems = Staging(
            kind, transfers, where, log, turn, str(config.created), stop, rehearsal, unlogged, left_out
        ).run()
    return [str(problem) for problem in problems]
