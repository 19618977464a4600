"""Compiles descriptions to the form that the journal stores and the pilot runs."""

import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache

from msgspec.structs import replace

from ensemble import paths
from ensemble.exceptions import EnTKMissingError, EnTKValueError, InputError
from ensemble.model.graph import EntryOrder
from ensemble.model.job import MIRROR_VARIABLES
from ensemble.model.program import program_in
from ensemble.model.results import ResultRule
from ensemble.model.shape import WHOLE_GPU, RankShape, Shape
from ensemble.model.task import InputFile, PipelineSpec, RunningLimit, TaskSpec, Transfer
from ensemble.text import shorten
from ensemble.workflow import compat, results, staging, task_paths, templates
from ensemble.workflow.after import Wanted, entries_of
from ensemble.workflow.description import RankGroup, TaskFields
from ensemble.workflow.entry_graph import EntryOf
from ensemble.workflow.fields import Mixed, Verbatim, parts_of
from ensemble.workflow.metadata import stored_metadata
from ensemble.workflow.yaml.placeholders import HERE
from ensemble.workflow.yaml.shellscan import ends_in_prose
from launch_methods.recipe import ExecScope, ForRank, Program, Recipe, Word
from resource_configs.mistakes import Location
from resource_configs.regexes import regex

OWN_FIELDS = frozenset({"name", "executable", "arguments", "environment", "creates"})
"""The fields in which the copies of a sweep most often differ. `compile_like` compiles only these."""

_RANK_VARIABLE = regex(
    r"\b(?:(?:RP|ENSEMBLE|ENSEMBLE_LOCAL|PMIX?|PMI_LOCAL)_RANK|SLURM_(?:PROC|LOCAL)ID|OMPI_COMM_WORLD_\w*RANK|"
    r"JSM_NAMESPACE_\w*RANK|PALS_\w*RANKID|MPI_LOCALRANKID|FLUX_TASK_\w+|ENSEMBLE_(?:NODE|CPUS|GPUS)|rp_sync_ranks)\b"
)


@dataclass
class Workflow:
    """Holds the compiled pipelines of a run, and what has to be done before and after them."""

    pipelines: list[PipelineSpec]
    place: Callable[[str], str] = field(default=lambda uid: "")
    """Where a task is written, as `file:line: `, if that is known."""
    shared_data: list[str] = field(default_factory=list)
    outputs: list[str] = field(default_factory=list)
    suspended: list[str] = field(default_factory=list)
    """The uids of the pipelines that start so."""
    prepare: Callable[[threading.Event], None] = field(default=lambda stop: None)
    """Builds its Python environments, unless it is told to stop."""
    groups: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """The members of the groups that its tasks come after."""
    field_place: Callable[[str, Location, str], str] = field(default=lambda uid, at, near: "")
    """Like `place`, for a location among a task's fields and text that is on that line."""
    entry_of: EntryOf | None = None
    """Which entry of a file a task is a copy of."""
    entry_graph: Sequence[EntryOrder] = ()
    """Its dependencies, summed up for a plan."""


class TaskProblem(Exception):
    """Says what is wrong with one field; the caller knows where the task is."""

    def __init__(self, key: str, message: str, kind: type[InputError] = EnTKValueError) -> None:
        self.key, self.message, self.kind = key, message, kind


def compile_task(
    uid: str,
    task: TaskFields,
    retries: int = 0,
    origin: str = "",
    values: Mapping[str, str] | None = None,
    entry: str = "",
) -> TaskSpec:
    """Returns the spec of a task, or raises `TaskProblem`.

    `retries` is for a task that does not set its own. `origin` is the user's side, if not the current directory.
    `values` fill its templates; in a script, its `metadata` does.
    `max_running` counts the tasks of one `entry`, or without that, those that run one program.
    """
    groups = task.rank_groups or [_all_ranks(task.ranks)]
    if task.rank_groups and task.ranks not in (1, total := sum(group.ranks for group in groups)):
        raise TaskProblem("ranks", f"it is {task.ranks}, but rank_groups add up to {total}. Leave it out.")
    programs = _programs(task, groups)
    if task.prefix and ends_in_prose(task.prefix.strip()):
        raise TaskProblem("prefix", "it ends in a comment, which would take in the command too. Remove that.")
    shape = Shape(
        tuple(_ranks(task, group) for group in groups), task.ranks_per_node or 0, task.mpi, task.priority
    )
    pre_exec = _steps("pre_exec", task.pre_exec, shape.ranks)
    post_exec = _steps("post_exec", task.post_exec, shape.ranks)
    recipe = Recipe(
        programs,
        environment=_environment(task.environment),
        pre_launch=tuple(task.pre_launch),
        pre_exec=pre_exec,
        post_exec=post_exec,
        post_launch=tuple(task.post_launch),
        exec_scope=_scope(task, pre_exec + post_exec),
        openmp=task.openmp,
        gpu_visibility=task.gpu_visibility,
        prefix=task.prefix,
        checkpoint_signal=task.checkpoint_signal or "",
        checkpoint_before=task.checkpoint_before,
    )
    tags = task.tags or {}
    if 0 < task.timeout < task.duration:
        raise TaskProblem(
            "timeout", "it is shorter than `duration`, so the task could never finish. Raise it."
        )
    sandbox, stdout, stderr = _paths(task)
    workdir = task.workdir and _workdir(task.workdir, origin)
    creates = _creates(task, sandbox, workdir) if task.creates else ()
    rules = _result_rules(task, sandbox, workdir) if task.results else ()
    retries = retries if task.retries is None else task.retries
    if task.retry_memory:
        _check_retry_memory(shape, retries)
    limit = None
    if task.max_running:
        limit = RunningLimit(entry or program_in(programs[0].executable), task.max_running)
    return TaskSpec(
        uid,
        shape,
        recipe,
        name=task.name,
        sandbox=sandbox,
        workdir=workdir,
        creates=creates,
        results=rules,
        stdout=stdout,
        stderr=stderr,
        fatal=task.error_is_fatal,
        logged=task.sandbox is False,
        retries=retries,
        retry_memory=task.retry_memory or 0,
        limit=limit,
        pool=task.pool,
        retry_pause=task.retry_pause,
        timeout=task.timeout,
        stall_timeout=task.stall_timeout,
        duration=task.duration,
        inputs=_transfers(task, staging.INPUTS)
        + (_templates(task, origin, values) if task.templates else ()),
        files=_declared_files(task.depends_on_files, origin) if task.depends_on_files else (),
        outputs=_transfers(task, staging.OUTPUTS),
        stage_on_error=task.stage_on_error,
        colocate=str(tags.get("colocate") or task.tag or ""),
        colocate_strictly=bool(task.tag and not tags.get("colocate")),
        exclusive=bool(tags.get("exclusive")),
        python_env=task.python_env,
        after=(_wanted(task),) if task.after or task.after_at_least is not None else (),
        metadata=stored_metadata(task.metadata, task.all_text) if task.metadata else "",
    )


def compile_like(model: TaskSpec, uid: str, task: TaskFields) -> TaskSpec:
    """Does as `compile_task`, in less time, for a task that differs from the `model` only in `OWN_FIELDS`.

    It must have no `templates` and no `max_running`, which can depend on more than their own fields.
    """
    recipe = replace(
        model.recipe,
        programs=_programs(task, task.rank_groups or [_all_ranks(task.ranks)]),
        environment=_environment(task.environment),
    )
    creates = _creates(task, model.sandbox, model.workdir)
    return replace(model, uid=uid, name=task.name, recipe=recipe, creates=creates)


def _programs(task: TaskFields, groups: Sequence[RankGroup]) -> tuple[Program, ...]:
    programs = tuple([_program(task, group) for group in groups])
    if not all(program.executable.strip() for program in programs):
        raise TaskProblem("executable", "there is no command to run. Give one.", EnTKMissingError)
    for program in programs:
        if (start := (task.prefix.strip() or program.executable).lstrip()).startswith("-"):
            raise TaskProblem(
                "prefix" if task.prefix.strip() else "executable",
                f"it begins with the option {shorten(start.split()[0], 40)}, not with a program. Ensemble calls the "
                "launcher: give the number of processes as `ranks`, and other options as the resource's "
                "`launcher_options`.",
            )
    return programs


def _wanted(task: TaskFields) -> Wanted:
    return Wanted("", "", entries=entries_of(task.after), at_least=task.after_at_least)


def _check_retry_memory(shape: Shape, retries: int) -> None:
    if not shape.memory_mb:
        raise TaskProblem("retry_memory", "it multiplies `mem_per_process`, which is not set. Give that too.")
    if not retries:
        raise TaskProblem(
            "retry_memory", "the task has no `retries`, so it would never get more memory. Give it some."
        )


@lru_cache(maxsize=256)
def _all_ranks(ranks: int) -> RankGroup:
    return RankGroup.model_construct(ranks=ranks)


def _paths(task: TaskFields) -> tuple[str, str, str]:
    """Returns the task's `sandbox`, `stdout` and `stderr`, expanded."""
    key = "sandbox"
    try:
        sandbox = "." if task.sandbox is False else task.sandbox and task_paths.sandbox(task.sandbox)
        key = "stdout"
        stdout = task.stdout and task_paths.output_file(task.stdout, sandbox)
        key = "stderr"
        return sandbox, stdout, task.stderr and task_paths.output_file(task.stderr, sandbox)
    except ValueError as error:
        raise TaskProblem(key, str(error)) from None


def _workdir(written: str, origin: str) -> str:
    try:
        return task_paths.workdir(written, origin)
    except ValueError as error:
        raise TaskProblem("workdir", str(error)) from None


def _creates(task: TaskFields, sandbox: str, workdir: str) -> tuple[str, ...]:
    try:
        return tuple([results.file_path(name, sandbox, workdir) for name in task.creates])
    except ValueError as error:
        raise TaskProblem("creates", str(error)) from None


def _result_rules(task: TaskFields, sandbox: str, workdir: str) -> tuple[ResultRule, ...]:
    try:
        return results.result_rules(task.results, sandbox, workdir)
    except ValueError as error:
        raise TaskProblem("results", str(error)) from None


def _templates(task: TaskFields, origin: str, values: Mapping[str, str] | None) -> tuple[Transfer, ...]:
    known = {**task.metadata, HERE: paths.normal(origin)} if values is None else values
    try:
        return tuple(templates.transfer(entry, origin, known, values is None) for entry in task.templates)
    except ValueError as error:
        raise TaskProblem("templates", str(error)) from None


def _declared_files(names: Iterable[str], origin: str) -> tuple[InputFile, ...]:
    try:
        return tuple(InputFile(task_paths.input_file(name, origin), "", "depends_on_files") for name in names)
    except ValueError as error:
        raise TaskProblem("depends_on_files", str(error)) from None


def _transfers(task: TaskFields, keys: Iterable[str]) -> tuple[Transfer, ...]:
    transfers = []
    for key in keys:
        for entry in getattr(task, key):
            try:
                transfers.append(staging.parse(key, entry))
            except ValueError as error:
                raise TaskProblem(key, str(error)) from None
    return tuple(transfers)


def _steps(key: str, entries: Iterable[str | dict[str, list[str]]], ranks: int) -> tuple[str | ForRank, ...]:
    steps: list[str | ForRank] = []
    for entry in entries:
        if isinstance(entry, str):
            steps.append(str(entry))
        elif (last := max(map(int, entry))) >= ranks:
            raise TaskProblem(key, f"there is no rank {last}: the task has {ranks}, counted from 0.")
        else:
            steps += (ForRank(int(rank), str(text)) for rank, texts in entry.items() for text in texts)
    return tuple(steps)


def _cpus(task: TaskFields, group: RankGroup) -> tuple[int | None, int | None]:
    source = group if group.cores_per_rank or group.threads_per_rank else task
    return source.cores_per_rank, source.threads_per_rank


def _ranks(task: TaskFields, group: RankGroup) -> RankShape:
    cores, threads = _cpus(task, group)
    gpus = task.gpus_per_rank if group.gpus_per_rank is None else group.gpus_per_rank
    memory_mb = task.mem_per_process if group.mem_per_process is None else group.mem_per_process
    threads = 1 if cores else threads or 1
    return RankShape(group.ranks, cores or 0, threads, _gpu_share(gpus), memory_mb, task.lfs_per_process)


def _gpu_share(gpus: float) -> int:
    # 0.33 and 0.334 both mean that three ranks share a GPU.
    if 0 < gpus < 1 and abs((sharers := round(1 / gpus)) * gpus - 1) <= 0.021:
        return WHOLE_GPU // sharers
    return round(gpus * WHOLE_GPU)


def _program(task: TaskFields, group: RankGroup) -> Program:
    cores, threads = _cpus(task, group)
    inherited = [] if group.executable else task.arguments
    arguments = inherited if group.arguments is None else group.arguments
    return Program(
        str(group.executable or task.executable),
        tuple(map(_word, arguments)),
        _environment(group.environment),
        threads or (0 if cores else 1),
    )


def _word(text: str) -> Word:
    return parts_of(text) if isinstance(text, Verbatim | Mixed) else str(text)


def _environment(variables: Mapping[str, str]) -> tuple[tuple[str, Word], ...]:
    if not variables:
        return ()
    # Scripts pass on all of `os.environ`, and with it the mirrors' passwords.
    return tuple((name, _word(value)) for name, value in variables.items() if name not in MIRROR_VARIABLES)


def _scope(task: TaskFields, steps: tuple[str | ForRank, ...]) -> ExecScope:
    """Decides whether `pre_exec` and `post_exec` run once for the task, or in every rank."""
    texts = [step for step in steps if isinstance(step, str)]
    if len(texts) < len(steps):
        if task.exec_scope == "task":
            raise TaskProblem("exec_scope", "entries for single ranks need 'rank'. Leave exec_scope out.")
        return "rank"
    once = task.entk.get(compat.OLD_STYLE) and not any(map(_RANK_VARIABLE.search, texts))
    return task.exec_scope or ("task" if once else "rank")
