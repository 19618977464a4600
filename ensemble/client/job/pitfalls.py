"""Warns of what tasks may do, but seldom mean to. Each check is one walk over the tasks, and gives few warnings."""

import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from pathlib import Path
from posixpath import basename, join, normpath
from typing import NamedTuple

from ensemble.client.job import commands
from ensemble.client.job.mpi_programs import MpiPrograms, has_swept_program
from ensemble.client.job.unstaged import UnstagedFiles
from ensemble.model.task import PipelineSpec, StageSpec, Sweep, TaskSpec, Transfer
from ensemble.text import count, printable, shorten
from ensemble.workflow.references import path_of
from ensemble.workflow.sweeps import walks
from ensemble.workflow.sweeps.marks import may_be_alike, word_mark
from resource_configs.regexes import regex

_Entry = tuple[PipelineSpec, StageSpec, TaskSpec]

_QUOTED = regex(r"""'[^']*'|"(?:[^"\\]|\\.)*"|\\.|(?<!\S)#[^\n]*""", re.DOTALL)
_NAMES = r"(srun|jsrun|aprun|prun|mpirun|mpiexec|flux run)"
_MENTION = regex(_NAMES)
_LAUNCHER = regex(
    r"(?:^|[;&|(\n])[ \t]*(?:(?:\w+=[^\s;&|(]*|time|exec|env|nohup|if|then|else|do|\{)[ \t]+)*"
    rf"(?:[^\s;&|(=]*/)?{_NAMES}(?:\.\w+)?(?!\S)(?! +(?:--version|--help|-V)\b)"
)


def warnings(pipelines: Sequence[PipelineSpec], origin: Path) -> list[str]:
    return [
        *_common_targets(pipelines, str(origin)),
        *of_commands(pipelines, set(), origin),
        *of_unstaged_files(pipelines, UnstagedFiles(str(origin))),
    ]


def of_unstaged_files(pipelines: Sequence[PipelineSpec], files: UnstagedFiles) -> Iterator[str]:
    """Yields the warning about commands that name a file of the user's which is not in their sandbox."""
    for tasks, name in _findings(pipelines, _Check(files.first, files.applies)):
        yield (
            f"{tasks} names {name}, which is in the workflow directory, but the task runs in a sandbox that lacks it. "
            "List it under `upload_input_data`, or give its whole path, which in YAML is "
            f"{{{{here}}}}/{normpath(name)}."
        )


def of_commands(pipelines: Sequence[PipelineSpec], given: set[object], origin: Path) -> Iterator[str]:
    """Yields the warnings about commands, but for the kinds in `given`, to which this adds."""
    for check in (_own_launchers, _common_files, _partial_prefixes, _lost_arguments, _background_commands):
        if check in given:
            continue
        for warning in check(pipelines):
            given.add(check)
            yield warning
    if _second_mpi_starts not in given:
        for warning in _second_mpi_starts(pipelines, origin):
            given.add(_second_mpi_starts)
            yield warning


class _Check(NamedTuple):
    """Holds a check of a task's recipe, and what spares it most of a sweep's copies."""

    find: Callable[[TaskSpec], str | None]
    applies: Callable[[TaskSpec], object] = lambda model: True
    """Says by a sweep's model whether any copy can have a finding."""
    digits_matter: Callable[[TaskSpec], bool] = lambda model: False
    """Otherwise one copy is checked for all that differ from it only in their digits."""


def _found(pipelines: Sequence[PipelineSpec], check: _Check) -> Iterator[tuple[_Entry, str, int]]:
    """Yields the tasks in which a check finds something, with that and the number of copies like them."""
    for pipeline in pipelines:
        for stage in pipeline.stages:
            for each in walks.sweeps_of(stage):
                for task, copies in _to_check(each, check) if isinstance(each, Sweep) else ((each, 1),):
                    if finding := check.find(task):
                        yield (pipeline, stage, task), finding, copies


def _to_check(sweep: Sweep, check: _Check) -> Iterable[tuple[TaskSpec, int]]:
    if not check.applies(sweep.model):
        return ()
    kinds = walks.kinds_of_recipes(sweep, check.digits_matter(sweep.model))
    # A product of long lists is searched only if some value is suspect beside the first of the others.
    return () if kinds.is_large_product and not any(map(check.find, kinds.along_the_axes())) else kinds


def _common_targets(pipelines: Sequence[PipelineSpec], origin: str) -> Iterator[str]:
    """Warns of tasks that can run at the same time and stage their output to the same path.

    Stages of one pipeline follow each other, so a later one may well replace an earlier one's file.
    """
    with_outputs = [
        (pipeline, stage, each)
        for pipeline in pipelines
        for stage in pipeline.stages
        for each in walks.sweeps_of(stage)
        if _model(each).outputs
    ]
    uses: Counter[str] = Counter()
    is_directory = cache(os.path.isdir)
    bases = {"origin": origin, "shared": "$SHARED", "session": "session:", "sessions": "resource:"}

    def final(transfer: Transfer) -> tuple[str, str] | None:
        """Returns the path that is written; and the source's name, if only the run can tell if that is a directory."""
        target, name = transfer.target, basename(transfer.source.path.rstrip("/"))
        if not name.strip(".") or not (target.base in bases or target.path.startswith("/")):
            return None
        path = normpath(join(bases.get(target.base, ""), target.path))
        if transfer.named:
            return path, ""
        if target.path.endswith("/") or not target.path.strip("."):
            return join(path, name), ""
        if not path.startswith("/"):
            return path, name
        # The file system is asked only about targets that repeat.
        return join(path, name) if uses[target.path] > 1 and is_directory(path) else path, ""

    def stands_apart(sweep: Sweep) -> bool:
        """Returns whether each copy of a sweep is sure to have targets that no other task has."""
        marks, outputs = walks.marks_of(sweep), sweep.model.outputs
        if sweep.size < len(with_outputs) or not marks.has_file_names(outputs):
            return False
        own = [key for key in map(final, outputs) if key]
        others = [t for *_, each in with_outputs if each is not sweep for t in _model(each).outputs]
        if not own:
            return True
        if any(
            isinstance(e, Sweep) and not walks.marks_of(e).has_file_names(e.model.outputs)
            for *_, e in with_outputs
        ):
            return False
        # Another task's target may turn out to be a directory, or not.
        taken = [path for key in map(final, others) if key for path in (key[0], f"{key[0]}/{word_mark(0)}")]
        return all(
            marks.is_unique("/".join(key))
            and not any(may_be_alike(key[0], path) for path in (*taken, *(other[0] for other in own[:at])))
            for at, key in enumerate(own)
        )

    writers: list[_Entry] = []
    for pipeline, stage, each in with_outputs:
        if isinstance(each, TaskSpec):
            writers.append((pipeline, stage, each))
        elif not stands_apart(each):
            writers += ((pipeline, stage, task) for task in each.copies())
    uses.update(each.target.path for _, _, task in writers for each in task.outputs)
    last: dict[tuple[str, str], _Entry] = {}
    clashes: dict[tuple[str, str], dict[str, _Entry]] = {}
    for entry in writers:
        pipeline, stage, task = entry
        for key in filter(None, map(final, task.outputs)):
            other = last.get(key, entry)
            last[key] = entry
            if other is not entry and (other[0] is not pipeline or other[1] is stage):
                clashes.setdefault(key, {other[2].uid: other})[task.uid] = entry
    if clashes:
        (path, _), tasks = next(iter(clashes.items()))
        more = f" The same goes for {count(len(clashes) - 1, 'more target')}." if len(clashes) > 1 else ""
        yield (
            f"{len(tasks):,} tasks that can run at the same time, such as {path_of(*next(iter(tasks.values())))}, "
            f"stage their output to {path}, so only the last one's is kept.{more} Give each its own target, "
            "with its name or a sweep's value in it."
        )


def _model(each: Sweep | TaskSpec) -> TaskSpec:
    return each.model if isinstance(each, Sweep) else each


def _launcher_called(task: TaskSpec) -> str | None:
    for text in (task.recipe.prefix, *(program.executable for program in task.recipe.programs)):
        if _MENTION.search(text) and (found := _LAUNCHER.search(_QUOTED.sub("_", text))):
            return found[1]
    return None


def _own_launchers(pipelines: Sequence[PipelineSpec]) -> Iterator[str]:
    """Warns of commands that call a launcher themselves."""
    first: dict[bool, tuple[_Entry, str]] = {}
    tasks: Counter[bool] = Counter()
    for entry, launcher, copies in _found(pipelines, _Check(_launcher_called)):
        several = entry[2].shape.ranks > 1
        first.setdefault(several, (entry, launcher))
        tasks[several] += copies
    for several, (entry, launcher) in first.items():
        others = f" (and {count(tasks[several] - 1, 'more task')})" if tasks[several] > 1 else ""
        effect = (
            f" in each of its {entry[2].shape.ranks:,} ranks, so the program runs that many times over"
            if several
            else " in a task of one rank, so all that it starts has only that rank's cores set aside for it"
        )
        yield (
            f"{path_of(*entry)}{others} calls {launcher}{effect}. Drop {launcher} and its options from the "
            "command, and give the number of processes as `ranks`: Ensemble calls the launcher."
        )


def _common_files(pipelines: Sequence[PipelineSpec]) -> Iterator[str]:
    check = _Check(commands.file_of_all_ranks, lambda model: model.shape.ranks > 1, commands.compares_files)
    for tasks, file in _findings(pipelines, check):
        yield (
            f"{tasks} writes to {file} from each of its ranks, so they overwrite each other's output. Name the "
            "file as the task's `stdout` or `stderr` to get the lines of all ranks, or put $ENSEMBLE_RANK in its name."
        )


def _partial_prefixes(pipelines: Sequence[PipelineSpec]) -> Iterator[str]:
    check = _Check(commands.outside_the_prefix, lambda model: model.recipe.prefix)
    for tasks, command in _findings(pipelines, check):
        yield (
            f"{tasks} runs `{command}` outside its `prefix`, which goes only before the first program of a command. "
            "To run all of it inside, write the command as bash -c '...', or put it in a script. What is meant "
            "to run outside belongs in `pre_exec` or `post_exec`."
        )


def _lost_arguments(pipelines: Sequence[PipelineSpec]) -> Iterator[str]:
    check = _Check(
        commands.lost_arguments, lambda model: any(each.arguments for each in model.recipe.programs)
    )
    for tasks, line in _findings(pipelines, check):
        yield (
            f"{tasks} loses its `arguments`: they are put after `{line}`, where they become part of a comment or a "
            "here-document. Remove the comment, or write the arguments in the command."
        )


def _background_commands(pipelines: Sequence[PipelineSpec]) -> Iterator[str]:
    for tasks, line in _findings(pipelines, _Check(commands.left_in_the_background)):
        yield (
            f"{tasks} leaves `{line}` in the background, so the task is DONE at once, and that process is ended "
            "with it. Drop the `&`, or end the command with `wait`."
        )


def _second_mpi_starts(pipelines: Sequence[PipelineSpec], origin: Path) -> Iterator[str]:
    check = _Check(
        MpiPrograms(str(origin)).second_start, lambda model: model.shape.launched, has_swept_program
    )
    for tasks, call in _findings(pipelines, check):
        yield (
            f"{tasks} starts MPI a second time in its ranks, with `{call}`, which fails or hangs under most "
            "launchers. Give each run of an MPI program a task of its own; they can share a `sandbox`."
        )


def _findings(pipelines: Sequence[PipelineSpec], check: _Check) -> Iterator[tuple[str, str]]:
    """Yields at most one pair: words for the tasks in which the check finds something, and its first finding."""
    found = _found(pipelines, check)
    for entry, text, copies in found:
        others = copies - 1 + sum(number for *_, number in found)
        more = f" (and {count(others, 'more task')})" if others else ""
        yield path_of(*entry) + more, shorten(printable(text), 80)
