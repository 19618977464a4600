"""Unpacks a call's arguments, with the result of each future among them in its place."""

import json
from functools import cache, partial
from typing import Any

from . import packing
from .results import PASSED, Finished, read_result_file
from .store import Store


def unpack(line: str, store: Store) -> Any:
    """Does as `packing.unpack`, for a line to which the pilot may have added results."""
    packed, _, passed = line.partition(PASSED)
    if not passed:
        return packing.unpack(packed, store, mapped=True)
    finished = json.loads(store.read(passed[1:]) if passed[0] == "@" else passed)

    def result_of(uid: str, task_class: type | None = None, fields: dict[str, Any] | None = None) -> object:
        found = Finished(*finished[uid])
        if task_class is None:
            return _value(uid, found, store)
        task: object = object.__new__(task_class)
        vars(task).update(fields or {}, exit_code=found.exit_code, _ens_result_values=found.values)
        if found.outcome or found.files:
            vars(task)["_ens_result"] = cache(partial(_value, uid, found, store))
        return task

    return packing.unpack(packed, store, mapped=True, result_of=result_of)


def _value(uid: str, found: Finished, store: Store) -> object:
    outcomes = [read_result_file(path, wait=True) for path in found.files] or [found.outcome]
    if not all(outcomes):
        raise RuntimeError(f"{uid} has left no result: its process exited before its function had returned")
    values = [packing.unpack(outcome[1:], store, mapped=True) for outcome in outcomes]
    return values if found.is_list else values[0]
