"""Shows a task's input files and its executable, with their digests."""

import time
from posixpath import join
from typing import Any

from ensemble.journal.task_state import TaskState
from ensemble.session import programs
from ensemble.session.programs import FoundProgram, Wanted
from ensemble.text import count
from ensemble.views.observer import Observer
from ensemble.views.phrases import table

_INPUTS_LISTED = 12
_SAME_START_SECONDS = 1
"""A lookup is asked for just after its task's start has been recorded."""


class TaskFiles:
    """Gives the digests for any of one session's tasks."""

    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        self._origin = observer.config.origin
        self._of_job: dict[int, dict[Wanted, list[FoundProgram]]] = {}

    def inputs(self, task: TaskState) -> list[dict[str, Any]]:
        """Returns the files that the task has read, or will read. Those that it has written are left out."""
        if not task.spec_as_run.files:
            return []
        return [
            {"path": join(self._origin, file.path), "role": file.role, "digest": digest or None}
            for file, digest in task.input_digests(task.spec_as_run)
            if digest or (digest is not None and file.role != "named")
        ]

    def executables(self, task: TaskState, inputs: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Returns its programs as far as they are known: those among its `inputs`, and those that its job has found."""
        found = {
            each["path"]: {"path": each["path"], "digest": each["digest"], "looked_up": None}
            for each in inputs
            if each["role"] == "executable"
        }
        recipe = task.spec_as_run.recipe
        for program in recipe.programs if task.job and not task.spec.call else ():
            if (wanted := programs.wanted_by(recipe, program)) and (version := self._version(task, wanted)):
                has_steps = bool(recipe.pre_launch or recipe.pre_exec or recipe.prefix)
                looked_up = {
                    "time": version.time,
                    "host": version.host,
                    "before_steps": has_steps and wanted.name[0] != "/",
                }
                found.setdefault(
                    version.path, {"path": version.path, "digest": version.digest, "looked_up": looked_up}
                )
        return list(found.values())

    def lines(self, task: TaskState) -> list[str]:
        inputs = self.inputs(task)
        rows = []
        for each in self.executables(task, inputs):
            rows.append(("Executable", self._named(each)))
            if looked_up := each["looked_up"]:
                when = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(looked_up["time"]))
                doubt = (
                    "; the task's steps or prefix may have chosen another"
                    if looked_up["before_steps"]
                    else ""
                )
                rows.append(("", f"as the job found it on {looked_up['host']} at {when}{doubt}"))
        others = [each for each in inputs if each["role"] != "executable"]
        rows += [
            ("" if index else "Inputs", self._named(each))
            for index, each in enumerate(others[:_INPUTS_LISTED])
        ]
        if (more := len(others) - _INPUTS_LISTED) > 0:
            rows.append(("", f"... and {count(more, 'more file')}; --json has all."))
        return table(rows) if rows else []

    def _named(self, file: dict[str, Any]) -> str:
        return f"{file['path'].removeprefix(f'{self._origin}/')}  {file['digest'] or 'not there at the submission'}"

    def _version(self, task: TaskState, wanted: Wanted) -> FoundProgram | None:
        if task.job not in self._of_job:
            job = self._observer.state.jobs[task.job - 1]
            self._of_job[task.job] = programs.read(self._observer.session.job_files(job.directory))
        started = (task.started or 0) + _SAME_START_SECONDS
        return next(
            (each for each in reversed(self._of_job[task.job].get(wanted, ())) if each.time <= started), None
        )
