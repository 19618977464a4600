"""From descriptions to the clean form that the journal stores and the pilot runs."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import TypeVar

from ensemble import states
from ensemble.exceptions import EnTKMissingError, EnTKTypeError, EnTKValueError, InputError, Refused
from ensemble.journal.records import PipelineSpec, StageSpec, TaskSpec
from ensemble.scheduler.shape import WHOLE_GPU, RankShape, Shape
from ensemble.workflow import compat
from ensemble.workflow.description import RankGroup, TaskFields
from ensemble.workflow.fields import Mixed, Verbatim, parts_of
from ensemble.workflow.pipeline import Pipeline, Stage
from ensemble.workflow.task import Task
from launch_methods.recipe import ExecScope, Program, Recipe, Word

_Part = TypeVar("_Part", Task, Pipeline)
_RANK_VARIABLE = re.compile(
    r"\b(?:(?:RP|ENSEMBLE|ENSEMBLE_LOCAL|PMIX?|PMI_LOCAL)_RANK|SLURM_(?:PROC|LOCAL)ID|OMPI_COMM_WORLD_\w*RANK|"
    r"JSM_NAMESPACE_\w*RANK|PALS_\w*RANKID|MPI_LOCALRANKID|FLUX_TASK_\w+|ENSEMBLE_(?:NODE|CPUS|GPUS)|rp_sync_ranks)\b"
)
_NOT_YET = (
    *(f"{verb}_input_data" for verb in ("upload", "link", "copy", "move")),
    *(f"{verb}_output_data" for verb in ("link", "copy", "move", "download")),
    *("lfs_per_process", "tags", "tag"),
)


@dataclass
class Workflow:
    pipelines: list[PipelineSpec]
    place: Callable[[str], str] = field(default=lambda uid: "")
    """Where a task is written, as `file:line: `, if that is known."""
    shared_data: list[str] = field(default_factory=list)
    outputs: list[str] = field(default_factory=list)


class TaskProblem(Exception):
    """What is wrong with one field; the caller knows where the task is."""

    def __init__(self, key: str, message: str, kind: type[InputError] = EnTKValueError) -> None:
        self.key, self.message, self.kind = key, message, kind


def compile_task(uid: str, task: TaskFields) -> TaskSpec:
    for key in _NOT_YET:
        if getattr(task, key):
            raise TaskProblem(
                key, "this version cannot do that yet. Remove it; files can be copied in pre_exec."
            )
    groups = task.rank_groups or [RankGroup.model_construct(ranks=task.ranks)]
    if task.rank_groups and task.ranks not in (1, total := sum(group.ranks for group in groups)):
        raise TaskProblem("ranks", f"it is {task.ranks}, but rank_groups add up to {total}. Leave it out.")
    programs = tuple(_program(task, group) for group in groups)
    if not all(program.executable.strip() for program in programs):
        raise TaskProblem("executable", "there is no command to run. Give one.", EnTKMissingError)
    shape = Shape(
        tuple(_ranks(task, group) for group in groups), task.ranks_per_node or 0, task.mpi, task.priority
    )
    recipe = Recipe(
        programs,
        environment=_environment(task.environment),
        pre_launch=tuple(task.pre_launch),
        pre_exec=tuple(task.pre_exec),
        post_exec=tuple(task.post_exec),
        post_launch=tuple(task.post_launch),
        exec_scope=task.exec_scope or _default_scope(task),
        openmp=task.openmp,
        gpu_visibility=task.gpu_visibility,
        prefix=task.prefix,
    )
    return TaskSpec(
        uid, shape, recipe, task.name, task.sandbox, task.stdout, task.stderr, task.error_is_fatal
    )


def _cpus(task: TaskFields, group: RankGroup) -> tuple[int | None, int | None]:
    source = group if group.cores_per_rank or group.threads_per_rank else task
    return source.cores_per_rank, source.threads_per_rank


def _ranks(task: TaskFields, group: RankGroup) -> RankShape:
    cores, threads = _cpus(task, group)
    gpus = task.gpus_per_rank if group.gpus_per_rank is None else group.gpus_per_rank
    memory_mb = task.mem_per_process if group.mem_per_process is None else group.mem_per_process
    return RankShape(group.ranks, cores or 0, 1 if cores else threads or 1, _gpu_share(gpus), memory_mb)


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
    return tuple((name, _word(value)) for name, value in variables.items())


def _default_scope(task: TaskFields) -> ExecScope:
    if task.entk.get(compat.OLD_STYLE) and not any(
        map(_RANK_VARIABLE.search, task.pre_exec + task.post_exec)
    ):
        return "task"
    return "rank"


def compile_objects(pipelines: object) -> Workflow:
    """Checks a script's objects, and takes their fields as they are now."""
    if not isinstance(pipelines, list | set | tuple) or not all(isinstance(p, Pipeline) for p in pipelines):
        raise EnTKTypeError(
            f"the workflow must be a list of Pipelines, such as [pipeline], not {pipelines!r}."
        )
    if not pipelines:
        raise EnTKMissingError("the workflow has no pipelines. Add at least one.")
    seen: dict[str, str] = {}
    specs = []
    for pipeline in in_order(pipelines) if isinstance(pipelines, set) else pipelines:
        path = _enter(pipeline, "", seen)
        if not pipeline.stages:
            raise EnTKMissingError(f"{path}: this pipeline has no stages. Add one with add_stages().")
        stages = tuple(_compile_stage(stage, f"{path}/", seen) for stage in pipeline.stages)
        specs.append(PipelineSpec(pipeline.uid, stages, pipeline.name or ""))
    return Workflow(specs)


def in_order(parts: Iterable[_Part]) -> list[_Part]:
    """The members of a set, as they were made."""
    return sorted(parts, key=lambda part: (len(part.uid), part.uid))


def _compile_stage(stage: Stage, parent: str, seen: dict[str, str]) -> StageSpec:
    path = _enter(stage, parent, seen)
    if not stage.tasks:
        raise EnTKMissingError(
            f"{path}: this stage has no tasks. Add one with add_tasks(), or leave the stage out."
        )
    if stage.post_exec:
        raise Refused(f"{path}: this version cannot call a stage's post_exec yet. Remove it.")
    tasks = []
    for task in in_order(stage.tasks):
        task_path = _enter(task, f"{path}/", seen)
        try:
            tasks.append(compile_task(task.uid, task.description(task_path)))
        except TaskProblem as problem:
            raise problem.kind(f"{task_path}: {problem.key}: {problem.message}") from None
    return StageSpec(stage.uid, tuple(tasks), stage.name or "")


def _enter(part: Pipeline | Stage | Task, parent: str, seen: dict[str, str]) -> str:
    path = parent + (part.name or part.uid)
    if part.uid in seen:
        raise Refused(
            f"{path}: this is the same object, or uid, as {seen[part.uid]}. Make a new one for each use."
        )
    if part.state != states.INITIAL:
        raise EnTKValueError(f"{path}: this has been run already (it is {part.state}). Make a new one.")
    seen[part.uid] = path
    return path
