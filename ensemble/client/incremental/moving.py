"""Follows a workflow's folder that has been moved or copied with its session, or is reached by another link.

`{{here}}` puts the folder's path into commands and workdirs. Without this, all those tasks would count as changed,
and a rerun in a copy would move the original's files aside.
"""

import os
import re
from collections.abc import Callable, Iterable
from copy import copy
from typing import TypeVar

import msgspec

from ensemble.journal.state import SessionState
from ensemble.model.task import PipelineSpec, TaskSpec

_Spec = TypeVar("_Spec", TaskSpec, PipelineSpec)

_JSON_STRING = re.compile(rb'"(?:[^"\\]|\\.)*"')
_NAME_CHARACTER = rb"[\w.+~\x80-\xff-]"


def as_moved(
    state: SessionState, old: str, new: str, written: Iterable[PipelineSpec]
) -> tuple[SessionState, tuple[TaskSpec, ...]]:
    """Returns a copy of the state as if the folder had always been `new`, and the specs that differ in it.

    A text that the `written` workflow still has stays: the user has spelled out the old path there.
    """
    move = _mover(old, new, written)
    moved, specs = copy(state), []
    moved.pipelines, moved.tasks, moved.sweeps = {}, {}, []
    for uid, original in state.pipelines.items():
        pipeline = moved.pipelines[uid] = copy(original)
        values = _applied(move, PipelineSpec(uid, (), values=pipeline.spec.values)).values
        pipeline.spec = msgspec.structs.replace(pipeline.spec, values=values)
        pipeline.stages = [copy(stage) for stage in pipeline.stages]
        for stage in pipeline.stages:
            stage.pipeline, stage.tasks = pipeline, [copy(task) for task in stage.tasks]
            for task in stage.tasks:
                task.stage, moved.tasks[task.spec.uid] = stage, task
                if (spec := _applied(move, task.spec)) is not task.spec:
                    task.spec = spec
                    specs.append(spec)
    return moved, tuple(specs)


def _mover(old: str, new: str, written: Iterable[PipelineSpec]) -> Callable[[bytes], bytes]:
    """Returns a function that changes the folder's path in JSON, which reaches every field that a spec may have."""
    before, after = (msgspec.json.encode(os.path.normpath(path))[1:-1] for path in (old, new))
    # It may follow an option, as in `-I/study/include`, but it is not the end of a longer path.
    whole_path = re.compile(
        rb"((?:^|(?<=\\[nt])|(?<![\w./\x80-\xff-]))(?:-\w+)?)%b(?!%b)" % (re.escape(before), _NAME_CHARACTER)
    )
    encoded = (text for text in map(msgspec.json.encode, written) if before in text)
    spelled_out = {string for text in encoded for string in _JSON_STRING.findall(text) if before in string}

    def move_string(found: re.Match[bytes]) -> bytes:
        if before not in found[0] or found[0] in spelled_out:
            return found[0]
        return whole_path.sub(lambda path: path[1] + after, found[0])

    return lambda text: _JSON_STRING.sub(move_string, text) if before in text else text


def _applied(move: Callable[[bytes], bytes], spec: _Spec) -> _Spec:
    """Returns the spec with the new path, or the same object if it does not have the old one."""
    moved = move(text := msgspec.json.encode(spec))
    return spec if moved == text else msgspec.json.decode(moved, type=type(spec))
