"""Decides where sessions are kept, creates them, and finds them by name."""

import contextlib
import os
import re
import time
from itertools import count
from pathlib import Path

from ensemble import paths
from ensemble.exceptions import Refused
from ensemble.session.directory import Session
from resource_configs.errors import suggest

_VARIABLE = "ENSEMBLE_SESSIONS"


def home() -> Path:
    """Returns the directory that is searched. A session on a machine's scratch has a link here."""
    return paths.absolute(os.path.expanduser(os.environ.get(_VARIABLE) or "sessions"))


def proposed(title: str, scratch: Path | None) -> Path:
    """Returns the directory that a session made now would get."""
    root = scratch if scratch and not os.environ.get(_VARIABLE) else home()
    # Launchers and batch directives have no way to quote some characters.
    stem = re.sub(r"[^A-Za-z0-9_.-]+", "-", title).strip("-.")[:60] or "ensemble"
    if not str(root).isprintable():
        raise Refused(f"{str(root)!r} has a control character. Set {_VARIABLE} to another directory.")
    return root / f"{stem}-{time.strftime('%Y%m%d-%H%M%S')}"


def create(title: str, scratch: Path | None) -> Session:
    """Makes the directory of a new session, under a name that no other has."""
    wanted = proposed(title, scratch)
    try:
        wanted.parent.mkdir(parents=True, exist_ok=True)
        for attempt in count(1):
            session = Session(wanted if attempt == 1 else wanted.with_name(f"{wanted.name}-{attempt}"))
            with contextlib.suppress(FileExistsError):
                # Private: whoever can write here can run code as the user, and tasks may hold tokens.
                session.directory.mkdir(mode=0o700)
                break
        session.inbox.mkdir()
        session.shared.mkdir()
    except OSError as error:
        raise Refused(
            f"cannot make a session in {wanted.parent}: {error.strerror}. "
            f"Set {_VARIABLE} to a directory that you and the compute nodes can write to."
        ) from None
    if wanted.parent != home():
        with contextlib.suppress(OSError):  # The session can still be found by its path.
            home().mkdir(exist_ok=True)
            (home() / session.name).symlink_to(session.directory)
    return session


def unlink(session: Session) -> None:
    """Removes the link that `create` makes in `home()` for a session that lies elsewhere."""
    if (link := home() / session.name).is_symlink():
        link.unlink()


def sessions() -> list[Session]:
    """Returns the sessions in `home()`, oldest first."""
    found = [_opened(file.parent) for file in home().glob("*/session.json")]
    return sorted(found, key=_created)


def find(name: str) -> Session:
    """Returns the session that `name` stands for, or raises `Refused`.

    `name` is a path, a session's name, the name of an ensemble (its latest session), a `sid`, or `last`.
    """
    for directory in (Path(name), home() / name):
        if os.path.isfile(directory / "session.json"):
            return _opened(directory)
    known = sessions()
    if not known:
        raise Refused(
            f"there is no session '{name}': {home()} has none. "
            f"Give a session's path, or go to where it was started, or set {_VARIABLE}."
        )
    for session in reversed(known):
        if name == "last" or re.fullmatch(re.escape(name) + r"-\d{8}-\d{6}(-\d+)?", session.name):
            return session
    for session in reversed(known):
        with contextlib.suppress(Refused):
            if name == session.config().sid:
                return session
    names = [session.name for session in reversed(known)]
    raise Refused(f"there is no session '{name}' in {home()}. {suggest(name, [*names, 'last'])}")


def _opened(directory: Path) -> Session:
    """Returns the session by the path that it was made with, which is the one that the compute nodes know."""
    directory = paths.absolute(directory)
    if directory.is_symlink():
        directory = directory.parent / directory.readlink()
    return Session(directory.resolve() if ".." in directory.parts else directory)


def _created(session: Session) -> float:
    try:
        return session.config().created
    except Refused:
        return 0
