"""Looks for the files that finished tasks have created."""

import os
import time
from collections.abc import Iterator, Mapping, Set
from concurrent.futures import ThreadPoolExecutor
from posixpath import join, normpath

from ensemble.journal.state import SessionState
from ensemble.model.states import DONE
from ensemble.model.task import TaskSpec
from ensemble.session.created_files import CreatedFile, created_by

_THREADS = 16
"""On a shared file system, each look is a round trip to a server."""
_QUICK_SECONDS = 50e-6
"""A look that takes less has been answered from this host's memory."""
_FILES_A_PIECE = 200


def missing(
    state: SessionState, specs: Mapping[str, TaskSpec], settled: Set[str], shared: str
) -> dict[str, str]:
    """Returns, by uid, a file of its `creates` that a task which is done no longer has.

    `specs` are the new ones of the tasks that are not `settled`.
    """
    unsettled = (state.tasks[uid] for uid in state.packed_uids() if uid not in settled)
    done = [task for task in (*state.in_memory(), *unsettled) if task.state == DONE]
    expected = [
        (task.spec.uid, name, join(directory, name))
        for task in done
        if (spec := specs.get(task.spec.uid, task.spec)).creates
        for directory in [task.directory(shared)]
        for name in spec.creates
    ]
    for sweep in state.compact_sweeps():
        expected += (file for file in created_by(sweep, shared) if file[0] in settled)
    gone = list(_all_absent(expected))
    moved = set(_moved_by_staging(state, shared)) if gone else set()
    return {uid: name for uid, name, path in reversed(gone) if not _is_within(normpath(path), moved)}


def _all_absent(expected: list[CreatedFile]) -> Iterator[CreatedFile]:
    """Looks in this thread for as long as the answers come quickly. Threads would then only wait for each other."""
    pieces = (expected[start : start + _FILES_A_PIECE] for start in range(0, len(expected), _FILES_A_PIECE))
    deadline = time.monotonic()
    for piece in pieces:
        yield from _absent(piece)
        if time.monotonic() > (deadline := deadline + _QUICK_SECONDS * len(piece)):
            break
    with ThreadPoolExecutor(_THREADS) as threads:
        for gone in threads.map(_absent, pieces):
            yield from gone


def _absent(expected: list[CreatedFile]) -> list[CreatedFile]:
    return [each for each in expected if not os.access(each[2], os.F_OK)]


def _moved_by_staging(state: SessionState, shared: str) -> Iterator[str]:
    """Yields the paths that the workflow itself takes away."""
    models = (sweep.model for sweep in state.compact_sweeps())
    sweeps_move = any(each.action == "move" for model in models for each in (*model.inputs, *model.outputs))
    for task in state.tasks.values() if sweeps_move else state.in_memory():
        for transfer in (*(task.spec.inputs if task.staged else ()), *task.spec.outputs):
            if transfer.action == "move":
                base = task.sandbox(shared) if transfer.source.base == "task" else shared
                yield normpath(join(base, transfer.source.path))


def _is_within(path: str, paths: set[str]) -> bool:
    while path not in paths and path.strip("/"):
        path = os.path.dirname(path)
    return path in paths
