"""Moves the files of replaced results out of the way of the tasks that run again, and says where they are then.

Whoever owns the session does that, once the edit is committed. It can be cut off and repeated at any point.
"""

import contextlib
import os
import shutil
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from ensemble.exceptions import Refused
from ensemble.journal.state import SessionState
from ensemble.journal.task_state import Replaced, TaskState
from ensemble.session import output
from ensemble.session.created_files import created_by
from ensemble.session.directory import Session
from ensemble.session.real_paths import add_with_parents

_FROM_ELSEWHERE = ".created"
_MOST_DIRECTORIES_LEFT = 100
"""Every node reads each, so their number must not grow with that of the tasks."""


class Move(NamedTuple):
    """Says what is moved aside for one replaced result."""

    directory: Path
    """It takes all the rest."""
    sandbox: str
    """Empty unless that is the task's default one, which becomes the `directory`."""
    files: Sequence[tuple[str, Path]]
    """Each with its new path."""
    is_certain: bool = True
    """If not, the task has most likely never begun, and gets no `directory` unless it has a sandbox."""


def directory_of(session: Session, replaced: Replaced) -> Path:
    return session.replaced / f"{replaced.number}-{replaced.task.spec.uid}"


def not_cleaned(session: Session, state: SessionState) -> list[Replaced]:
    """Returns the replaced results whose files have not been removed."""
    try:
        there = set(os.listdir(session.replaced))
    except FileNotFoundError:
        there = set()
    return [
        each
        for each in state.replaced
        if (each.number > state.moved_aside_count and each.task.has_begun)
        or directory_of(session, each).name in there
    ]


def place_of(session: Session, replaced: Replaced, path: str) -> Path:
    """Returns where a file of the task lies once it has been moved aside."""
    task, shared, file = replaced.task, str(session.shared), Path(os.path.normpath(path))
    directory = directory_of(session, replaced)
    if not task.spec.sandbox and file.is_relative_to(sandbox := task.sandbox(shared)):
        return directory / file.relative_to(sandbox)
    start = task.directory(shared) if file.is_relative_to(task.directory(shared)) else "/"
    return directory / _FROM_ELSEWHERE / file.relative_to(start)


def moves_due(session: Session, state: SessionState) -> list[Move]:
    """Returns what has to be moved before a task may start. It touches no file."""
    due = [each for each in state.replaced if each.number > state.moved_aside_count]
    shared = str(session.shared)
    files = {
        each.number: _files_elsewhere(session, each.task, state) if each.task.has_begun else []
        for each in due
    }
    # A file that several tasks write stays for those that keep their results, and so does a directory with theirs.
    in_use = _with_their_directories(_created_so_far(state, shared) if any(files.values()) else ())
    return [
        Move(
            directory_of(session, each),
            "" if each.task.spec.sandbox else each.task.sandbox(shared),
            [(path, place_of(session, each, path)) for path in files[each.number] if path not in in_use],
            each.task.has_begun,
        )
        for each in due
    ]


def carry_out(session: Session, moves: Sequence[Move]) -> None:
    """Makes the moves, or raises `Refused`."""
    if not moves:
        return
    needed = [session.shared, Path(session.config().origin)]
    try:
        session.replaced.mkdir(exist_ok=True)
        for move in moves:
            if not move.directory.exists():
                if move.sandbox and os.path.lexists(move.sandbox):
                    os.rename(move.sandbox, move.directory)
                elif move.is_certain:
                    move.directory.mkdir()
            for source, target in move.files:
                if not any(each.is_relative_to(source) for each in needed):
                    _move(source, target)
    except OSError as error:
        raise Refused(
            f"an earlier result cannot be moved aside: {error.filename or session.replaced}: "
            f"{error.strerror or error}. Fix that, and start the run again."
        ) from None


def directories_left(session: Session, moves: Sequence[Move]) -> list[str]:
    """Returns the directory of the sandboxes, and those that the most other files are moved out of."""
    others = Counter(os.path.dirname(source) for move in moves for source, _ in move.files)
    return [str(session.shared), *(path for path, _ in others.most_common(_MOST_DIRECTORIES_LEFT))]


def _created_so_far(state: SessionState, shared: str) -> Iterator[str]:
    """Yields what the tasks that have run are to create."""
    yield from (path for task in state.in_memory() if task.attempts for path in task.created_files(shared))
    packed = set(state.packed_uids())
    for sweep in state.compact_sweeps():
        yield from (path for uid, _, path in created_by(sweep, shared) if uid in packed)


def _files_elsewhere(session: Session, task: TaskState, state: SessionState) -> list[str]:
    """Returns the task's files outside its default sandbox: its output, and what it creates or will create."""
    shared, spec, successor = str(session.shared), task.spec, state.tasks.get(task.spec.uid)
    paths = task.created_files(shared) + (successor.created_files(shared) if successor else [])
    if spec.sandbox and not spec.logged:
        # Other tasks may share an output file that the user has named.
        _, stdout, stderr = output.places(session, task)
        paths += [path for path, named in ((stdout, spec.stdout), (stderr, spec.stderr)) if not named]
    own = () if spec.sandbox else f"{task.sandbox(shared)}/"
    elsewhere = [
        path for path in dict.fromkeys(map(os.path.normpath, paths)) if not f"{path}/".startswith(own)
    ]
    # It cannot run again without its inputs, which may lie in a directory that it fills.
    read = (successor.spec if successor else spec).files if elsewhere else ()
    inputs = _with_their_directories(
        os.path.join(state.origin, file.path) for file in read if file.role != "named" and file.digest
    )
    return [path for path in elsewhere if path not in inputs]


def _with_their_directories(paths: Iterable[str]) -> set[str]:
    found: set[str] = set()
    for path in paths:
        add_with_parents(found, os.path.normpath(path))
    return found


def _move(source: str, target: Path) -> None:
    """Moves a file or a tree, unless that has been done. Between file systems it takes a copy, which can be cut off."""
    if os.path.lexists(target):
        return
    partial = target.with_name(f".{target.name}.partial")
    if os.path.lexists(source):
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            os.rename(source, target)
            return
        except OSError:
            if os.path.islink(source) or not os.path.isdir(source):
                shutil.move(source, partial)
            else:
                shutil.copytree(source, partial, symlinks=True, dirs_exist_ok=True)
                shutil.rmtree(source)
    with contextlib.suppress(FileNotFoundError):
        os.rename(partial, target)
