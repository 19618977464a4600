"""Says where the result of a task is, for the script and for the calls that take it as an argument."""

import os
import time
from typing import Any, NamedTuple

PASSED = "|"
"""In a call's arguments, what follows this says where the results of its futures are.

That is a JSON object with a `Finished` for each uid, or `@` and the name of such an object in the store.
"""


class Finished(NamedTuple):
    """Holds what a task that is done has left."""

    outcome: str
    """What a pooled process has packed. It is empty for any other task."""
    files: list[str]
    """Where the ranks of any other call have each left their outcome."""
    is_list: bool
    """Whether the result is a list with a value for each rank."""
    exit_code: int | None
    values: dict[str, Any]
    """Those that its `results` have found."""


def result_file(directory: str, uid: str, rank: int) -> str:
    return f"{directory}/{uid}.result-{rank}"


def read_result_file(path: str, wait: bool) -> str:
    """Returns the packed outcome that a rank has left; empty if there is none."""
    # On a shared file system, the news of a task's end can arrive before its file.
    for pause in (0, 0.2, 0.5, 1.5) if wait else (0, 0):
        time.sleep(pause)
        try:
            if pause or not wait:
                os.listdir(os.path.dirname(path))
            with open(path) as stream:
                return stream.read()
        except OSError:
            continue
    return ""
