"""Names the tasks that a pending task comes after and that have not ended."""

from itertools import islice

from ensemble.journal.state import SessionState
from ensemble.model.graph import members_of
from ensemble.model.task import Dependency
from ensemble.text import count, shorten

_MOST_LOOKED_AT = 200
"""Each may cost a page of a large session's index."""


def as_written(after: tuple[Dependency, ...]) -> str:
    return shorten(", ".join(dict.fromkeys(dependency.written for dependency in after)), 100)


def awaited(after: tuple[Dependency, ...], state: SessionState) -> str:
    """Says what a task in an open stage waits for. Of many tasks it looks at the last, which tend to end last."""
    groups = [members_of(dependency.group, state.groups) for dependency in after]
    uids = (uid for members in groups for uid in reversed(members))
    tasks = (state.tasks.get(uid) for uid in dict.fromkeys(islice(uids, _MOST_LOOKED_AT)))
    unfinished = sorted((task for task in tasks if task and task.ended is None), key=lambda task: task.index)
    if sum(map(len, groups)) > _MOST_LOOKED_AT:
        size = f" ({count(len(groups[0]), 'task')})" if len(groups) == 1 else ""
        which = f"{unfinished[0].path} and perhaps others have" if unfinished else "some have"
        return f"it comes after {as_written(after)}{size}, of which {which} not ended"
    if not unfinished:
        return f"it comes after {as_written(after)}, and is about to be released or skipped"
    first, *others = unfinished
    more = f", and {count(len(others), 'more unfinished task')}" if others else ""
    return f"it comes after {first.path}, which is {first.state.lower()}{more}"
