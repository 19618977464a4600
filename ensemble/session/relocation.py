"""Takes note that a session has been copied or moved, and points its links at its new place.

Links are absolute, whether staging or a task has made them. Left alone, they would dangle after a move, and after a
copy a task would write through them into the original.
"""

import contextlib
import os
import stat
from collections.abc import Iterator
from pathlib import Path

from msgspec.structs import replace

from ensemble.journal.state import SessionState
from ensemble.model.states import DONE
from ensemble.session import file_tree, sharing, transfer
from ensemble.session.config import Location
from ensemble.session.directory import Session

_PARTIAL = ".partial-000000000000"


def follow_move(session: Session, state: SessionState) -> None:
    """Mends the links of an ended session that is no longer where it was. If this is cut off, it can be repeated."""
    config = session.config()
    if config.locations:
        old: str | None = config.locations[-1].directory
    else:
        from ensemble.journal.format1_jobs import directory_at_last_job  # Few sessions need it.

        old = directory_at_last_job(session.directory, session.host.disk)
    is_copy = old is not None and os.path.exists(old)
    if old is None or (is_copy and os.path.samefile(old, session.directory)):
        return
    sharing.close_unless_shared(session)
    prefixes = old, os.path.realpath(old)
    for link in (*_links_below(session.directory), *_staged_links(session, state, config.origin, is_copy)):
        if link.name == _PARTIAL:  # It goes when the link that it was to replace is mended.
            continue
        text = link.readlink()
        if not text.is_relative_to(session.directory) and (
            prefix := next(filter(text.is_relative_to, prefixes), None)
        ):
            _point(link, session.directory / text.relative_to(prefix))
    session.write_config(replace(config, locations=(*config.locations, present_location(session, state))))


def present_location(session: Session, state: SessionState) -> Location:
    """Returns the location of the session's next job."""
    return Location(len(state.jobs) + 1, str(session.directory))


def _links_below(top: Path) -> Iterator[Path]:
    unread = [str(top)]
    while unread:
        # A task cannot get at the links in a directory that it has closed, either.
        with contextlib.suppress(PermissionError), os.scandir(unread.pop()) as entries:
            for entry in entries:
                if entry.is_symlink():
                    yield Path(entry.path)
                elif entry.is_dir():
                    unread.append(entry.path)


def _staged_links(session: Session, state: SessionState, origin: str, is_copy: bool) -> Iterator[Path]:
    """Yields the links that staging has made outside the session. Those of finished work stay with an original."""
    bases = transfer.bases(session, origin)
    for task in state.tasks.values():
        if is_copy and task.state == DONE:
            continue
        for entry in (*task.spec.inputs, *task.spec.outputs):
            if entry.action == "link" and entry.target.base != "reference":
                target = transfer.locate(entry.target, bases | {"task": task.sandbox(bases["shared"])})
                if not Path(os.path.normpath(target)).is_relative_to(session.directory):
                    link = target if target.is_symlink() else target / Path(entry.source.path).name
                    if link.is_symlink():
                        yield link


def _point(link: Path, destination: Path) -> None:
    def put() -> None:
        file_tree.put_whole(link, _PARTIAL, lambda partial: partial.symlink_to(destination))

    try:
        put()
    except PermissionError:  # A copied tree keeps its read-only directories.
        mode = link.parent.stat().st_mode
        link.parent.chmod(mode | stat.S_IWUSR)
        put()
        link.parent.chmod(mode)
