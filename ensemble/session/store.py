"""Decides where sessions are kept, creates them, and finds them by name."""

import contextlib
import os
import pwd
import re
import time
from itertools import count
from pathlib import Path
from shlex import quote

from ensemble import paths, terminal
from ensemble.exceptions import Refused
from ensemble.session.directory import Session
from resource_configs.errors import suggest

_VARIABLE = "ENSEMBLE_SESSIONS"
_FOLDER = "sessions"
_STAMP = r"-\d{8}-\d{6}(-\d+)?"


def home() -> Path:
    """Returns the directory that is searched. A session on a machine's scratch has a link here."""
    return paths.absolute(os.path.expanduser(os.environ.get(_VARIABLE) or _FOLDER))


def proposed(title: str, scratch: Path | None) -> Path:
    """Returns the directory that a session made now would get."""
    root = scratch if scratch and not os.environ.get(_VARIABLE) else home()
    if not str(root).isprintable():
        raise Refused(f"{str(root)!r} has a control character. Set {_VARIABLE} to another directory.")
    return root / f"{_stem(title)}-{time.strftime('%Y%m%d-%H%M%S')}"


def _stem(title: str) -> str:
    # Launchers and batch directives have no way to quote some characters.
    return re.sub(r"[^A-Za-z0-9_.-]+", "-", title).strip("-.")[:60] or "ensemble"


def may_have_title(session: Session, title: str) -> bool:
    """Returns whether a session's name is one that `create` gives for this title."""
    return re.fullmatch(re.escape(_stem(title)) + _STAMP, session.name) is not None


def create(title: str, scratch: Path | None) -> Session:
    """Makes the directory of a new session, under a name that no other has."""
    wanted = proposed(title, scratch)
    try:
        # Sticky, so that in a group's folder nobody can put a directory of theirs in the session's place.
        wanted.parent.mkdir(mode=0o1777, parents=True, exist_ok=True)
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


def sessions(also_in: Path | None = None) -> list[Session]:
    """Returns the sessions in `home()` that this user can read, oldest first.

    `also_in` is a folder, and adds those that a command would find that is typed there.
    """
    entries = _entries(home())
    if (
        also_in
        and not os.environ.get(_VARIABLE)
        and (other := also_in / _FOLDER).resolve() != home().resolve()
    ):
        entries += _entries(other)
    found = [_opened(each) for each in entries if os.path.isfile(each / "session.json")]
    return sorted(found, key=_created)


def find(name: str) -> Session:
    """Returns the session that `name` stands for, or raises `Refused`.

    `name` is a path, a session's name, the name of an ensemble (its latest session), a `sid`, or `last`. Where
    several match, the user's own go before those that others have shared.
    """
    for directory in (Path(name), home() / name):
        if os.path.isfile(directory / "session.json"):
            return _opened(directory)
        if _is_closed(directory):
            raise _closed(directory)
    known = sorted(sessions(), key=lambda session: other_owner(session.directory) is None)
    for session in reversed(known):
        if _is_called(session.name, name):
            return session
    for directory in reversed(closed()):
        if _is_called(directory.name, name):
            raise _closed(directory)
    if not known:
        remedy = f"Give a session's path, or go to where it was started, or set {_VARIABLE}."
        if terminal.is_relayed():  # The laptop's variable does not reach the host.
            remedy = "Go to the folder from which it was started, or give the session's path on the host."
        else:
            remedy += " For a run on another computer, begin with `ensemble --on HOST`."
        raise Refused(f"there is no session '{name}': {home()} has none. {remedy}")
    for session in reversed(known):
        with contextlib.suppress(Refused):
            if name == session.config().sid:
                return session
    names = [session.name for session in reversed(known)]
    raise Refused(f"there is no session '{name}' in {home()}. {suggest(name, [*names, 'last'])}")


def find_own(name: str) -> Session:
    """Is `find` for a command that changes the session, and refuses one that the user can only read."""
    session = find(name)
    if not os.access(session.directory, os.W_OK) and (owner := other_owner(session.directory)):
        raise Refused(f"{session.name} belongs to {owner}, and you can only read it. Ask {owner} to do this.")
    return session


def closed() -> list[Path]:
    """Returns the sessions in `home()` that this user cannot enter."""
    return [each for each in _entries(home()) if re.search(f"{_STAMP}$", each.name) and _is_closed(each)]


def other_owner(directory: Path) -> str | None:
    """Returns the name of the user who owns a directory, unless that is this user, or cannot be seen."""
    try:
        uid = directory.stat().st_uid
    except OSError:
        return None
    if uid == os.geteuid():
        return None
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return f"user {uid}"


def _entries(directory: Path) -> list[Path]:
    try:
        return sorted(directory.iterdir())
    except OSError:
        return []


def _is_called(session: str, name: str) -> bool:
    return name == "last" or re.fullmatch(re.escape(name) + _STAMP, session) is not None


def _is_closed(directory: Path) -> bool:
    """Returns whether a path leads to or through a directory that this user may not enter."""
    try:
        os.stat(directory / "session.json")
    except (OSError, ValueError) as error:
        # A bare name in a closed working directory is not known to be anything.
        return isinstance(error, PermissionError) and (len(directory.parts) > 1 or os.path.lexists(directory))
    return False


def _closed(directory: Path) -> Refused:
    directory = paths.absolute(directory)
    if owner := other_owner(directory):
        return Refused(
            f"{directory} belongs to {owner}, and is private. To let you read it, {owner} can run "
            f"`ensemble share {quote(str(directory))} GROUP`, with a group of yours."
        )
    return Refused(
        f"you may not enter {directory}, or a directory on the way to it. Ask its owner to open that, and to run "
        "`ensemble share` on the session."
    )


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
