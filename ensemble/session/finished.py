"""Finds what a task that has ended has left for those who wait for its result."""

from ensemble.functions.results import Finished, result_file
from ensemble.journal.task_state import TaskState
from ensemble.session.directory import Session
from ensemble.session.private_files import private_directory


def finished(session: Session, task: TaskState) -> Finished:
    """Returns where the task's result is. It reads no file."""
    spec, outcome, files = task.spec_as_run, task.end.outcome, []
    if spec.call and not outcome:
        directory = private_directory(session, task, task.job) or task.sandbox(str(session.shared))
        files = [result_file(directory, spec.uid, rank) for rank in range(spec.shape.ranks)]
    is_list = spec.shape.ranks > 1 or bool(spec.call and spec.call.as_ranks)
    return Finished(outcome, files, is_list, task.exit_code, task.result_values if spec.results else {})
