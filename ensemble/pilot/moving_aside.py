"""Moves replaced results aside in a thread, so that a slow file system does not hold up the pilot's loop."""

import asyncio
import contextlib
import threading
from collections.abc import Callable

from ensemble.exceptions import Refused
from ensemble.journal.state import SessionState
from ensemble.journal.writer import Superseded
from ensemble.model.cause import Cause
from ensemble.pilot.core.events import Event, MoveAside, MovedAside, StopRequested
from ensemble.pilot.journal_keeper import JournalKeeper
from ensemble.pilot.refreshes import Refreshes
from ensemble.session.directory import Session


def start(
    session: Session,
    state: SessionState,
    journal: JournalKeeper,
    refreshes: Refreshes,
    action: MoveAside,
    post: Callable[[Event], None],
) -> None:
    """Begins the moves that are due, and answers in the loop's thread."""
    from ensemble.session import replaced  # Most pilots are spared the import.

    loop = asyncio.get_running_loop()
    moves = replaced.moves_due(session, state) if action.moves is None else action.moves
    directories = action.directories or replaced.directories_left(session, moves)

    def move() -> Event:
        # Otherwise a crash of this node could leave a task done in the journal, and its sandbox gone.
        if problem := journal.commit_records():
            return StopRequested(problem)
        try:
            replaced.carry_out(session, moves)
        except Refused as error:
            return StopRequested(Cause("staging", str(error)))
        return MovedAside(action.replaced)

    def answer(event: Event) -> None:
        if isinstance(event, MovedAside):
            refreshes.start(directories, lambda: post(event))
        else:
            post(event)
            post(MovedAside(0))

    def work() -> None:
        # The loop's own next commit finds that the pilot is superseded, and the loop may have ended.
        with contextlib.suppress(Superseded, RuntimeError):
            loop.call_soon_threadsafe(answer, move())

    try:
        threading.Thread(target=work, daemon=True).start()
    except RuntimeError:  # The process limit.
        work()
