"""Warns of results that an edit leaves as they are, although a fresh run might give others."""

from collections.abc import Iterator, Sequence
from itertools import dropwhile

from ensemble.journal.state import SessionState
from ensemble.journal.task_state import TaskState
from ensemble.model.states import DONE
from ensemble.model.task import TaskSpec
from ensemble.text import count
from ensemble.workflow.diff import Difference


def warnings(state: SessionState, difference: Difference) -> Iterator[str]:
    if readers := _readers_of_old_columns(state, difference):
        yield (
            f"New `results`, `metadata` or sweep values rerun nothing, so $ENSEMBLE_AFTER had the earlier ones for "
            f"{_some(readers, difference)}. If the new ones matter there, use --rerun."
        )
    if later := _after_a_removed_task(state, difference):
        yield (
            f"A task that leaves an earlier stage reruns nothing, so its files may have gone into "
            f"{_some(later, difference)}. If they have, use --rerun. With `after`, such an edit is a change."
        )


def _readers_of_old_columns(state: SessionState, difference: Difference) -> list[TaskState]:
    known = {task.spec.uid: task.spec for task in state.in_memory()}  # Each was compared with its new spec.
    given = difference.revision.given_tasks(among=known)
    edited = {spec.uid for spec in given if _columns(known[spec.uid]) != _columns(spec)}
    edited.update(
        task.spec.uid for task in state.in_memory() if task.earlier_spec and task.has_earlier_results
    )
    if not edited:
        return []
    groups = edited | {name for name, members in state.groups.items() if not edited.isdisjoint(members)}

    def reads(spec: TaskSpec) -> bool:
        return any(each.group in groups and not each.implied for each in spec.after)

    sweeps_read = any(reads(sweep.model) for sweep in state.compact_sweeps())
    tasks = state.tasks.values() if sweeps_read else state.in_memory()
    found = (task for task in tasks if task.spec.after and reads(task.spec) and _stays(task, difference))
    return sorted(found, key=lambda task: task.index)


def _columns(spec: TaskSpec) -> object:
    return set(spec.results), spec.metadata, set(spec.values), set(spec.other_columns)


def _after_a_removed_task(state: SessionState, difference: Difference) -> list[TaskState]:
    shrunk = {task.stage for task in difference.removed if task.state == DONE}
    found: list[TaskState] = []
    for pipeline in state.pipelines.values() if shrunk else ():
        stages = list(dropwhile(lambda stage: stage not in shrunk, pipeline.stages))[1:]
        later = (task for stage in stages for task in stage.tasks)
        found += (task for task in later if _stays(task, difference))
    return found


def _stays(task: TaskState, difference: Difference) -> bool:
    """Returns whether a task has started, and no run of it is due now or later."""
    uid = task.spec.uid
    is_settled = uid in difference.reasons or uid in difference.kept or uid in difference.passed_over
    return task.attempts > 0 and not is_settled and uid in difference.paths


def _some(tasks: Sequence[TaskState], difference: Difference) -> str:
    more = f" and {count(len(tasks) - 1, 'more task')}" if tasks[1:] else ""
    return difference.paths[tasks[0].spec.uid] + more
