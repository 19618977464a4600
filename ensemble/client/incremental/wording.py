"""Says what an incremental run is going to do, and why."""

from collections.abc import Callable, Iterable, Mapping, Sequence, Set

from ensemble.journal.task_state import TaskState
from ensemble.text import count, printable, shorten
from ensemble.views.phrases import table
from ensemble.workflow.diff import NOT_FINISHED, NOT_STARTED, Difference, Reason
from ensemble.workflow.references import short_path_of

_REASONS_SHOWN = 12
_TASKS_NAMED = 3


def lines(difference: Difference, session: str | None, everything: bool = False) -> list[str]:
    """Returns the counts, and the tasks that run by their reasons: each by itself, if the user wants `everything`."""
    paths, reasons = difference.paths, difference.reasons
    where = f"In {session}" if session else "In a new session"
    found = [f"{where}, {len(reasons):,} of {count(len(paths), 'task')} will run" + (":" if reasons else ".")]
    groups: dict[object, tuple[Reason, list[str]]] = {}
    for uid, reason in reasons.items():
        groups.setdefault(uid if everything else reason, (reason, []))[1].append(uid)
    ordered = list(groups.values())
    if not everything:
        ordered.sort(key=lambda group: group[0].kind == "upstream")
    shown = ordered if everything else ordered[:_REASONS_SHOWN]
    rows = [
        (f"  {_label(reason)}", f"{_some(uids, paths.__getitem__)}: {reason.message}")
        for reason, uids in shown
    ]
    found += table(rows) if rows else []
    if rest := sum(len(tasks) for _, tasks in ordered[len(shown) :]):
        found.append(f"  and {count(rest, 'task')} for other reasons; `plan --all` has them")
    others = (
        ("Stopped, to start over or for good", _paths(difference.stopped)),
        ("No longer in the workflow", _paths(difference.removed)),
        ("Kept", _in_order(difference.kept, paths)),
        ("Left for a later run", _in_order(difference.passed_over, paths)),
    )
    found += (f"{title}: {_some(tasks)}." for title, tasks in others if tasks)
    if callbacks := _callbacks_to_come(difference):
        again = ", such as those that have been taken out" if difference.removed else ""
        found.append(f"{count(callbacks, 'callback')} will see new results, and may add tasks{again}.")
    return [printable(line) for line in found]


def _callbacks_to_come(difference: Difference) -> int:
    called, dormant = set(difference.revision.called_back), set(difference.revision.dormant)
    stages = (stage for each in difference.pipelines if each.uid not in dormant for stage in each.stages)
    return sum(stage.callback and stage.uid not in called for stage in stages)


def _label(reason: Reason) -> str:
    return "unfinished" if reason in (NOT_STARTED, NOT_FINISHED) else reason.kind


def _in_order(uids: Set[str], paths: Mapping[str, str]) -> list[str]:
    return [paths[uid] for uid in paths if uid in uids] if uids else []


def _paths(tasks: Iterable[TaskState]) -> list[str]:
    return [short_path_of(task.stage.pipeline.spec, task.stage.spec, task.spec) for task in tasks]


def _some(tasks: Sequence[str], path_of: Callable[[str], str] = str) -> str:
    more = len(tasks) - _TASKS_NAMED
    return ", ".join(shorten(path_of(task), 70) for task in tasks[:_TASKS_NAMED]) + (
        f" and {more:,} more" if more > 0 else ""
    )
