"""Describes a task's launch, as the pilot starts it and as a plan shows it."""

import json
from collections.abc import Mapping
from typing import NamedTuple

from ensemble.journal.task_state import StageState, TaskState
from ensemble.model.shape import WHOLE_GPU, Shape
from ensemble.model.task import TaskSpec
from launch_methods import environment
from launch_methods.base import LaunchMethod, LaunchRequest, Site
from launch_methods.layout import Layout
from launch_methods.rank_variables import NAMES
from launch_methods.registry import FORK

NAMES_FOR_THE_RUNNER = {"ENSEMBLE_NAMES": json.dumps(NAMES)}
"""Tells the runner of functions which variable holds which fact."""


class Route(NamedTuple):
    method: LaunchMethod
    node: str | None
    """The node whose worker starts the task; None for a launcher, which runs beside the pilot."""


def route(
    task: TaskState,
    layout: Layout,
    method: LaunchMethod,
    has_workers: bool,
    on_one_node: LaunchMethod | None = None,
) -> Route:
    """Returns how a placed task is started: by its node's worker, or by the launcher beside the pilot."""
    if has_workers and (method.single_node or not task.spec.shape.launched):
        return Route(FORK, layout.runs[0].nodes[0])
    if on_one_node and len(layout.runs) == 1 and len(layout.runs[0].nodes) == 1:
        return Route(on_one_node, layout.runs[0].nodes[0])
    return Route(method, None)


def session_variables(
    name: str, directory: str, resource: str, deadline: float | None, deadline_file: str
) -> dict[str, str]:
    return environment.variables(
        deadline=f"{deadline:.0f}" if deadline else "",
        deadline_file=deadline_file,
        session=name,
        pilot="pilot.0000",
        resource=resource,
        session_directory=directory,
        sessions_directory=directory.rpartition("/")[0],
    )


def size_variables(shape: Shape) -> dict[str, str]:
    first = shape.groups[0]
    return environment.variables(cores_per_rank=str(first.cpus), gpus_per_rank=f"{first.gpus / WHOLE_GPU:g}")


def entk_name(task: TaskState) -> str:
    """Returns the task's name as EnTK gives it in RP_TASK_NAME."""
    return f"{task.spec.uid},{task.spec.name or None},{entk_stage_name(task.stage)}"


def entk_stage_name(stage: StageState) -> str:
    own, pipeline = stage.spec, stage.pipeline.spec
    return f"{own.uid},{own.name or None},{pipeline.uid},{pipeline.name or None}"


def is_lone_rank(spec: TaskSpec) -> bool:
    """Returns whether a node's worker can put the task in its place, so that it needs no wrapper."""
    recipe = spec.recipe
    return not (spec.shape.launched or spec.call or recipe.pre_launch or recipe.post_launch)


def needs_port(spec: TaskSpec) -> bool:
    """Returns whether the task gets the variables of torch.distributed."""
    return spec.shape.launched or (spec.call is not None and spec.call.as_ranks)


def request(
    task: TaskState,
    layout: Layout,
    site: Site,
    common: Mapping[str, str],
    port: int = 29500,
    directory: str = "",
    arguments: str = "",
) -> LaunchRequest:
    """Returns what a launch method needs to start the task.

    `port` is where the ranks of a launched task may meet. `directory` takes its files in place of the sandbox,
    and `arguments` go to its function in place of those in its spec.
    """
    spec, sandbox, name = task.spec, task.sandbox(site.shared), entk_name(task)
    own = environment.variables(path=task.path, attempt=str(max(task.attempts, 1)), uid=spec.uid, name=name)
    variables = {**own, **common, **size_variables(spec.shape)}
    if needs_port(spec):
        variables["MASTER_PORT"] = str(port)
    workdir = spec.workdir and task.directory(site.shared)
    launch = LaunchRequest(spec.uid, sandbox, spec.recipe, layout, variables, directory, workdir=workdir)
    if call := spec.call:
        stays = "sandbox" if call.in_sandbox or workdir else ""
        parts_of_call = (call.context, call.function, arguments or call.arguments, stays)
        variables["ENSEMBLE_CALL"] = " ".join(parts_of_call)
        variables["ENSEMBLE_CALL_REPORT"] = launch.report
        variables |= NAMES_FOR_THE_RUNNER
    return launch
