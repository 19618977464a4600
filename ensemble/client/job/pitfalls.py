"""Warns of what tasks may do, but seldom mean to. Each check is one walk over the tasks, and gives few warnings."""

import os
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from pathlib import Path
from posixpath import basename, join, normpath

from ensemble.client.job import commands
from ensemble.client.job.mpi_programs import MpiPrograms
from ensemble.model.task import PipelineSpec, StageSpec, TaskSpec, Transfer
from ensemble.text import count, printable, shorten
from ensemble.workflow.references import path_of

_Entry = tuple[PipelineSpec, StageSpec, TaskSpec]

_QUOTED = re.compile(r"""'[^']*'|"(?:[^"\\]|\\.)*"|\\.|(?<!\S)#[^\n]*""", re.DOTALL)
_NAMES = r"(srun|jsrun|aprun|prun|mpirun|mpiexec|flux run)"
_MENTION = re.compile(_NAMES)
_LAUNCHER = re.compile(
    r"(?:^|[;&|(\n])[ \t]*(?:(?:\w+=[^\s;&|(]*|time|exec|env|nohup|if|then|else|do|\{)[ \t]+)*"
    rf"(?:[^\s;&|(=]*/)?{_NAMES}(?:\.\w+)?(?!\S)(?! +(?:--version|--help|-V)\b)"
)


def warnings(pipelines: Sequence[PipelineSpec], origin: Path) -> list[str]:
    return [*_common_targets(pipelines, str(origin)), *of_commands(pipelines, set(), origin)]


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


def _entries(pipelines: Sequence[PipelineSpec]) -> Iterator[_Entry]:
    return ((p, stage, task) for p in pipelines for stage in p.stages for task in stage.tasks)


def _common_targets(pipelines: Sequence[PipelineSpec], origin: str) -> Iterator[str]:
    """Warns of tasks that can run at the same time and stage their output to the same path.

    Stages of one pipeline follow each other, so a later one may well replace an earlier one's file.
    """
    writers = [entry for entry in _entries(pipelines) if entry[2].outputs]
    uses = Counter(each.target.path for _, _, task in writers for each in task.outputs)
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


def _own_launchers(pipelines: Sequence[PipelineSpec]) -> Iterator[str]:
    """Warns of commands that call a launcher themselves."""
    first: dict[bool, tuple[_Entry, str]] = {}
    tasks: Counter[bool] = Counter()
    for entry in _entries(pipelines):
        recipe = entry[2].recipe
        for text in (recipe.prefix, *(program.executable for program in recipe.programs)):
            if _MENTION.search(text) and (found := _LAUNCHER.search(_QUOTED.sub("_", text))):
                several = entry[2].shape.ranks > 1
                first.setdefault(several, (entry, found[1]))
                tasks[several] += 1
                break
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
    for tasks, file in _findings(pipelines, commands.file_of_all_ranks):
        yield (
            f"{tasks} writes to {file} from each of its ranks, so they overwrite each other's output. Name the "
            "file as the task's `stdout` or `stderr` to get the lines of all ranks, or put $ENSEMBLE_RANK in its name."
        )


def _partial_prefixes(pipelines: Sequence[PipelineSpec]) -> Iterator[str]:
    for tasks, command in _findings(pipelines, commands.outside_the_prefix):
        yield (
            f"{tasks} runs `{command}` outside its `prefix`, which goes only before the first program of a command. "
            "To run all of it inside, write the command as bash -c '...', or put it in a script. What is meant "
            "to run outside belongs in `pre_exec` or `post_exec`."
        )


def _lost_arguments(pipelines: Sequence[PipelineSpec]) -> Iterator[str]:
    for tasks, line in _findings(pipelines, commands.lost_arguments):
        yield (
            f"{tasks} loses its `arguments`: they are put after `{line}`, where they become part of a comment or a "
            "here-document. Remove the comment, or write the arguments in the command."
        )


def _background_commands(pipelines: Sequence[PipelineSpec]) -> Iterator[str]:
    for tasks, line in _findings(pipelines, commands.left_in_the_background):
        yield (
            f"{tasks} leaves `{line}` in the background, so the task is DONE at once, and that process is ended "
            "with it. Drop the `&`, or end the command with `wait`."
        )


def _second_mpi_starts(pipelines: Sequence[PipelineSpec], origin: Path) -> Iterator[str]:
    for tasks, call in _findings(pipelines, MpiPrograms(str(origin)).second_start):
        yield (
            f"{tasks} starts MPI a second time in its ranks, with `{call}`, which fails or hangs under most "
            "launchers. Give each run of an MPI program a task of its own; they can share a `sandbox`."
        )


def _findings(
    pipelines: Sequence[PipelineSpec], check: Callable[[TaskSpec], str | None]
) -> Iterator[tuple[str, str]]:
    """Yields at most one pair: words for the tasks in which the check finds something, and its first finding."""
    found = ((entry, finding) for entry in _entries(pipelines) if (finding := check(entry[2])))
    for entry, text in found:
        others = sum(1 for _ in found)
        more = f" (and {count(others, 'more task')})" if others else ""
        yield path_of(*entry) + more, shorten(printable(text), 80)
