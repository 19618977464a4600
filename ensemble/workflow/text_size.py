"""Measures the text that tasks hold, against the memory that this process may use."""

import os
import resource
from collections import Counter
from functools import cache

import msgspec

from ensemble.model.task import Sweep, TaskSpec
from ensemble.workflow.sweeps.marks import Marks, marked_axes, marks_in, samples

# The client and the pilot each hold the text about three times over, as tasks and as the journal's bytes.
_COPIES = 4
# A task that has just been compiled still holds its `after` as written, and later only the names of groups.
_ENCODER = msgspec.json.Encoder(enc_hook=lambda unresolved: None)

REMEDY = "Put long values in a file and give tasks its name, or split the run."


def of(task: TaskSpec) -> int:
    """Returns the bytes that a task takes in the journal."""
    return len(_ENCODER.encode(task))


def of_longest(sweep: Sweep, part: object) -> int:
    """Returns a number of bytes that a part of a sweep's model has in no copy more than."""
    columns = Marks(marked_axes(sweep.axes)).columns
    letters = sum(n * max(map(len, samples(columns[each]))) for each, n in Counter(marks_in(part)).items())
    return len(_ENCODER.encode(part)) + letters * len(r"\u0000")


def excess(total: int) -> str | None:
    """Returns the cause and the remedy if tasks of so many bytes cannot be stored, and else None."""
    if total * _COPIES <= (memory := _memory()):
        return None
    return (
        f"with this, the tasks' text comes to {total // 10**6:,} MB or more, since each holds its values in full. "
        f"The limit is {memory // _COPIES // 10**6:,} MB, a quarter of the memory that may be used here. {REMEDY}"
    )


@cache
def _memory() -> int:
    limits = (resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA))
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([installed, *(limit for limit in limits if limit != resource.RLIM_INFINITY)])
