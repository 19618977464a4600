"""Works out which files each task reads, and fills `TaskSpec.files` with their digests."""

import os
import re
import shutil
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from posixpath import join, normpath

from msgspec.structs import replace

from ensemble import paths
from ensemble.client import files
from ensemble.client.inputs.deliveries import Deliveries, final_target
from ensemble.client.inputs.swept_paths import SweptPaths
from ensemble.client.inputs.versions import Versions
from ensemble.model.task import FileRole, InputFile, PipelineSpec, StageSpec, Sweep, TaskSpec
from ensemble.workflow import templates
from ensemble.workflow.compile import Workflow
from ensemble.workflow.sweeps import walks
from ensemble.workflow.sweeps.marks import MARK, names_in
from launch_methods import command, shell

_PLAIN = re.compile(r"[\w./+-]+")


class Recorder:
    """Gives tasks the digests of their input files, for one workflow and all that is added to it."""

    def __init__(self, origin: Path, workflow: Workflow) -> None:
        """Of `workflow` it takes only `shared_data` and `outputs`."""
        self._origin = paths.normal(origin)
        self._delivered = Deliveries(self._origin)
        self._versions = Versions(self._delivered)
        self._entries: dict[tuple[str, FileRole], InputFile | None] = {}
        self._of_executables: dict[object, tuple[InputFile, ...]] = {}
        """The files of tasks that have no others."""
        self._file_at, self._names_in = cache(_file_at), cache(names_in)
        self._is_on_path = cache(lambda name: name in shell.BUILTINS or shutil.which(name) is not None)
        self._shared = [
            (normpath(final_target(each, each.target.path)), self._absolute(each.source.path))
            for each in files.parse("shared_data", workflow.shared_data)
            if each.source.base == "origin" and each.target.base == "shared"
        ]
        self._delivered.note(files.parse("outputs", workflow.outputs))

    def pipelines(self, pipelines: Sequence[PipelineSpec]) -> list[PipelineSpec]:
        """Returns the pipelines with their tasks' files as they are now."""
        stages = iter(self.stages([stage for pipeline in pipelines for stage in pipeline.stages]))
        return [replace(each, stages=tuple([next(stages) for _ in each.stages])) for each in pipelines]

    def stages(self, stages: Sequence[StageSpec]) -> list[StageSpec]:
        self._versions.look_again()
        self._entries.clear()
        self._of_executables.clear()
        self._file_at.cache_clear()
        self._names_in.cache_clear()
        for stage in stages:
            for each in walks.sweeps_of(stage):
                if isinstance(each, Sweep):
                    self._delivered.note_sweep(each)
                elif each.inputs or each.outputs:
                    self._delivered.note(each.inputs + each.outputs)
        return [walks.rewritten(stage, self._task, self._decisive) for stage in stages]

    def _decisive(self, sweep: Sweep) -> list[object]:
        """Returns the texts of a sweep's model that `_task` needs the values of. It finds no file at any other mark."""
        swept = SweptPaths(sweep, self._origin, self._names_in)
        decisive = [
            *swept.of_commands(self._is_on_path),
            *swept.of_inputs(self._delivered, bool(self._shared)),
        ]
        task = sweep.model
        if task.creates and (decisive or task.files or task.inputs or self._executables(sweep.copy(0))):
            decisive += swept.of_created()
        return [*decisive, *swept.that_may_coincide()]

    def _task(self, task: TaskSpec) -> TaskSpec:
        executables = self._executables(task)
        if task.inputs or task.files or (executables and task.creates):
            return replace(task, files=self._files(task, executables))
        if not executables:
            return task
        if (key := tuple(executables)) not in self._of_executables:
            self._of_executables[key] = self._files(task, executables)
        return replace(task, files=self._of_executables[key])

    def _files(self, task: TaskSpec, executables: list[tuple[str, FileRole]]) -> tuple[InputFile, ...]:
        named = [(join(self._origin, file.path), file.role) for file in task.files]
        created = {normpath(join(task.workdir, name)) for name in task.creates}
        found: dict[tuple[str, FileRole], InputFile | None] = {}
        for key in (*executables, *named, *self._staged(task)):
            if key not in self._entries:
                self._entries[key] = self._entry(*key)
            if key[0] not in created:
                found[key] = self._entries[key]
        filled = (
            InputFile(self._short(each.filling.path), templates.LOADED[each.source.path].digest, "template")
            for each in task.inputs
            if each.filling
        )
        # Where another role says that the task reads a file, the doubt about a named one is settled.
        sure = {path for path, role in found if role != "named"}
        kept = (
            file for (path, role), file in found.items() if file and (role != "named" or path not in sure)
        )
        return *kept, *filled

    def _entry(self, path: str, role: FileRole) -> InputFile | None:
        if self._delivered.covers(path):
            return None
        if MARK.search(path):
            return InputFile(self._short(path), "", role)
        if role in ("named", "read", "executable") and os.path.isdir(path):
            return None
        if (version := self._versions.of(path)) is None:
            return None if os.path.exists(path) else InputFile(self._short(path), "", role)
        is_watched = role in ("named", "depends_on_files") and not version.is_directory
        return InputFile(self._short(path), version.digest, role, version.modified_ns if is_watched else 0)

    def _executables(self, task: TaskSpec) -> list[tuple[str, FileRole]]:
        """Returns the task's executables that are given by a relative path, where its wrapper will find them."""
        found: list[tuple[str, FileRole]] = []
        for program in task.recipe.programs:
            *whole, word = command.file_names(program.executable)
            if word[0] == "/" or ("/" not in word and _PLAIN.fullmatch(word) and self._is_on_path(word)):
                continue
            for name in (word, *whole):
                if path := self._beside(task, name):
                    found.append((path, "executable"))
                    break
        return found

    def _beside(self, task: TaskSpec, name: str) -> str | None:
        directory = task.workdir or task.sandbox
        if task.inputs and not task.workdir:
            targets = (final_target(t, t.target.path) for t in task.inputs if t.target.base == "task")
            if normpath(name) in map(normpath, targets):
                return None  # Staging brings it.
        places = (directory, self._origin) if directory.startswith("/") else (self._origin,)
        for place in places:
            if (_PLAIN.fullmatch(name) or self._is_listed(place, name)) and (
                path := self._file_at(place, name)
            ):
                return path
        return None

    def _is_listed(self, directory: str, name: str) -> bool:
        """Returns whether a path may exist. Listings spare the file system a question for each command of a sweep."""
        for part in name.split("/"):
            if part not in ("", ".", "..") and part not in self._names_in(directory):
                return False
            directory = f"{directory}/{part}"
        return True

    def _staged(self, task: TaskSpec) -> Iterator[tuple[str, FileRole]]:
        for each in task.inputs:
            if each.source.base == "origin":
                yield self._absolute(each.source.path), "upload"
            elif each.source.base == "shared":
                wanted = normpath(each.source.path)
                for target, source in self._shared:
                    if wanted == "." or f"{target}/".startswith(f"{wanted}/"):
                        yield source, "shared_data"
                    elif target == "." or wanted.startswith(f"{target}/"):
                        part = join(source, os.path.relpath(wanted, target))
                        if self._versions.of(part):  # Or a task is to put it there.
                            yield part, "shared_data"

    def _absolute(self, path: str) -> str:
        return paths.normal(join(self._origin, path))

    def _short(self, path: str) -> str:
        return path.removeprefix(f"{self._origin}/")


def _file_at(directory: str, name: str) -> str | None:
    return paths.normal(path) if os.path.isfile(path := f"{directory}/{name}") else None


def record(workflow: Workflow, origin: Path) -> None:
    """Gives a workflow's tasks the digests of their input files."""
    workflow.pipelines = Recorder(origin, workflow).pipelines(workflow.pipelines)
