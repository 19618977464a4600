"""Ends a session and its job."""

import contextlib
import time
from collections.abc import Callable

from ensemble.batch.base import BatchError, JobStatus
from ensemble.batch.registry import SYSTEMS
from ensemble.exceptions import EnTKError
from ensemble.journal.file import Damaged, JournalReader
from ensemble.session import liveness
from ensemble.session.directory import Epoch, Session
from ensemble.session.messages import Cancel

_PILOT_SECONDS = 25
_BATCH_SECONDS = 45


def cancel(session: Session, reason: str, hurry: Callable[[], bool] = lambda: False) -> None:
    """Cancels a session and its job.

    Returns when no process of the run is left, or as soon as the job has been told once `hurry()` is true.
    """
    # The pilot ends its tasks in order and says why, which a signal from the batch system would cut short.
    with contextlib.suppress(OSError):
        session.post(Cancel(reason))
    done = 0
    while (epoch := session.last_epoch()).number > done:  # A job may have submitted its successor.
        _cancel_job(session, epoch, reason, hurry)
        done = epoch.number


def _cancel_job(session: Session, epoch: Epoch, reason: str, hurry: Callable[[], bool]) -> None:
    """Gives one epoch's pilot time to end by itself, then cancels its job and closes the journal."""
    _wait(lambda: epoch.job() is not None or not liveness.is_being_submitted(epoch), _BATCH_SECONDS, 0.2)
    if (job := epoch.job()) is None:
        if epoch.directory.exists():
            liveness.close(session, epoch, JobStatus("ended"), canceled=reason)
        return
    system = SYSTEMS[job.system]
    try:
        started = JournalReader(session.journal).replay()[0].started
    except Damaged:
        started = None
    if started and not epoch.is_lost():
        _wait(lambda: epoch.exit_status() is not None or hurry(), _PILOT_SECONDS, 0.1)
    try:
        if epoch.exit_status() is None:
            system.cancel(job)
    except BatchError as error:
        raise EnTKError(
            f"job {job.id} could not be canceled: {error}. Try `ensemble cancel` again."
        ) from None

    def ended() -> bool:
        return (status := system.status(job)) is not None and status.phase == "ended"

    _wait(lambda: hurry() or ended(), _BATCH_SECONDS if epoch.exit_status() is None else 5, 2)
    if epoch.exit_status() is not None or ended() or (not started and job.system != "local"):
        with contextlib.suppress(OSError):
            liveness.close(session, epoch, JobStatus("ended"), canceled=reason)


def _wait(condition: Callable[[], bool], seconds: float, longest_pause: float) -> None:
    deadline, pause = time.monotonic() + seconds, 0.02
    while not condition() and time.monotonic() < deadline:
        pause = min(1.5 * pause, longest_pause)
        time.sleep(pause)
