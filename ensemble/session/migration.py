"""Deals with sessions of format 1: prepares them for format 2, and talks to their pilots.

`journal.jsonl` is never changed. It becomes the start of the new journal when the first marker is renamed into place,
so a migration that is killed before that has not happened, and is done again.
"""

import errno
import os
import time

import msgspec

from ensemble.batch import local
from ensemble.journal.records import FORMAT
from ensemble.session import snapshot
from ensemble.session.directory import Session
from ensemble.session.messages import Cancel


def prepare(session: Session) -> None:
    """Locks the code of format 1 out of a session whose last job has ended, and gives its next job today's code."""
    config = session.config()
    if config.format < FORMAT:
        _claim_an_epoch(session)
        snapshot.write(session.code)
        session.write_config(msgspec.structs.replace(config, format=FORMAT))


def _claim_an_epoch(session: Session) -> None:
    """Takes the lock of format 1, and keeps it. Whoever gets a later epoch then finds a format that it refuses."""
    from ensemble.journal.format1_jobs import EPOCHS, epochs  # Few sessions need it.

    disk, folder = session.host.disk, session.directory / EPOCHS
    draft = folder / f".{disk.unique_word()}"
    disk.make_directory(draft)
    disk.write_whole(draft / "owner", local.own_id().encode())
    while True:
        try:
            disk.rename(draft, folder / str(max(epochs(session.directory, disk), default=0) + 1))
        except OSError as error:
            if error.errno not in (errno.EEXIST, errno.ENOTEMPTY):
                raise
        else:
            return


def post(session: Session, cancel: Cancel) -> None:
    """Asks a pilot of format 1 to cancel. It takes one task a file, and does not answer."""
    for uid in cancel.uids if cancel.uids is not None else (None,):
        message = {"request": "Cancel", "reason": cancel.reason, "uid": uid}
        file = session.inbox / f"{time.time_ns()}-{os.getpid()}.json"
        session.host.disk.write_whole(file, msgspec.json.encode(message))
