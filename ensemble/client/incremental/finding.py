"""Finds the session in which an incremental run goes on."""

import contextlib
import fcntl
import os
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from ensemble.client.job.request import RunRequest
from ensemble.exceptions import Refused
from ensemble.session import store
from ensemble.session.config import Config
from ensemble.session.directory import Session
from ensemble.views import phrases

_LOCK_POLL_SECONDS = 0.1
_PATIENCE_SECONDS = 30


def session_for(request: RunRequest, name: str | None, rehearsal: bool | None) -> Session | None:
    """Returns the session with this `name`, or else the workflow's latest. Returns None if it has had none.

    A rehearsal's results never stand in for real ones, nor the other way round. With None for `rehearsal`, as
    for a plan, one that is named may be either.
    """
    if name is not None:
        session = store.find_own(name)
        config = session.config()
        if rehearsal is not None and _is_rehearsal(config) != rehearsal:
            remedy = (
                "is no rehearsal. Leave out --rehearse" if rehearsal else "is a rehearsal. Add --rehearse"
            )
            raise Refused(f"{session.name} {remedy}, or name another session.")
        if config.ends_with_client:
            raise Refused(f"{session.name} is an Executor's session, which has no workflow. Name another.")
        return session
    elsewhere = None
    for session in reversed(store.sessions(also_in=request.origin)):
        if not store.may_have_title(session, request.title) or store.other_owner(session.directory):
            continue
        config = session.config()
        if (
            config.name != request.title
            or config.ends_with_client
            or _is_rehearsal(config) != bool(rehearsal)
        ):
            continue
        if is_from(session, Path(config.origin), request.origin):
            return session
        elsewhere = elsewhere or (session, config.origin)
    if elsewhere:
        session, origin = elsewhere
        raise Refused(
            f"the latest session called '{request.title}' was started from {origin}, and may be another study's. "
            f"To continue it, name it: --session {phrases.handle(session)}. For a new one, give the workflow "
            "another `name`."
        )
    return None


@contextlib.contextmanager
def one_at_a_time(origin: Path, stop: threading.Event) -> Iterator[None]:
    """Keeps two runs in one folder from both finding no session and starting one. Some file systems have no locks."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            folder = os.open(origin, os.O_RDONLY)
            stack.callback(os.close, folder)
            deadline = time.monotonic() + _PATIENCE_SECONDS
            # The lock may be anyone's, such as that of `flock . ensemble run ...`.
            while not _lock(folder) and time.monotonic() < deadline and not stop.wait(_LOCK_POLL_SECONDS):
                pass
        yield


def _lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _is_rehearsal(config: Config) -> bool:
    return config.rehearsal or config.spares_files


def is_from(session: Session, its_origin: Path, origin: Path) -> bool:
    """Returns whether a session is that of the workflow in `origin`, which may have been moved or copied with it."""
    with contextlib.suppress(OSError):
        return os.path.samefile(its_origin, origin) or session.directory.resolve().is_relative_to(
            origin.resolve()
        )
    return True
