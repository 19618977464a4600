"""Sizes one pool's job by the tasks that may go to it: those that name it, and those of no pool that it can hold."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

from ensemble.client.job import target
from ensemble.client.job.admission import JobAdmission
from ensemble.client.job.localhost import Localhost
from ensemble.client.job.request import RunRequest
from ensemble.client.job.slurm_request import cluster_for
from ensemble.exceptions import Refused
from ensemble.model.shape import WHOLE_GPU, RankShape, Shape
from ensemble.model.task import PipelineSpec, StageSpec, TaskSpec
from ensemble.session.config import Sizing
from ensemble.workflow.compile import Workflow
from ensemble.workflow.sweeps import walks
from launch_methods.recipe import Program, Recipe

_ONE_GPU = Shape((RankShape(gpus=WHOLE_GPU),))


def shapes_by_pool(pipelines: Iterable[PipelineSpec]) -> defaultdict[str, list[Shape]]:
    """Returns the different shapes of the tasks, by the pool that they name."""
    kinds = dict.fromkeys((task.pool, task.shape) for task, _ in walks.all_models(pipelines))
    shapes = defaultdict(list)
    for pool, shape in kinds:
        shapes[pool].append(shape)
    return shapes


class SizedPool:
    """Holds the largest job of one pool. It asks `target` for the job that some shapes need, as often as it takes."""

    plan: target.JobPlan
    sizing: Sizing
    shapes: list[Shape]
    """Those that the job is sized for."""

    def __init__(
        self,
        request: RunRequest,
        here: bool,
        host: Localhost | None,
        own: Sequence[Shape],
        free: Sequence[Shape],
    ) -> None:
        """`request` has the pool's description. Raises `Refused` if it can have no job, whatever the tasks."""
        self.request, self._here, self._host = request, here, host
        self.refusals: dict[Shape, str] = {}
        """Why the job could not be made to hold a shape."""
        wanted = request.resource
        # A part of a node that is given in CPUs gets GPUs only for a task that has no other pool.
        if wanted.gpus == 0 or (wanted.gpus is None and wanted.cpus and not wanted.exclusive):
            free = [shape for shape in free if not shape.gpus]
        if not self._try([*own, *free]):
            if not self._try(own):
                self._resolve([])
                if not all(map(self.stretch_to, own)):
                    return  # The run is refused for that task, with its place.
            for wants_gpus in (False, True):
                self._add_the_smallest([shape for shape in free if bool(shape.gpus) == wants_gpus])
        # Nothing is asked for on behalf of a task that cannot run here anyway.
        if (fitting := [*own, *filter(self.holds, free)]) != self.shapes:
            self._try(fitting)
        if request.adaptive and self._has_only_gpu_nodes():
            self.stretch_to(_ONE_GPU)

    @property
    def admission(self) -> JobAdmission:
        assert isinstance(self.plan.admission, JobAdmission), "it is the plan of one job"
        return self.plan.admission

    def holds(self, shape: Shape) -> bool:
        return self.admission.misfit(shape) is None

    def stretch_to(self, shape: Shape) -> bool:
        """Makes the job hold one more shape if it can, and returns whether it does."""
        if shape.gpus and self.request.resource.gpus == 0:
            self.refusals[shape] = "it needs GPUs, and the pool has `gpus: 0`."
            return False
        before = self.plan, self.sizing, self.shapes
        held = list(filter(self.holds, self.shapes))
        try:
            self._resolve([*self.shapes, shape])
        except Refused as error:
            self.refusals[shape] = str(error).removeprefix(self.request.resource_place)
            return False
        if problem := self.admission.misfit(shape):
            self.refusals[shape] = problem
        elif all(map(self.holds, held)):
            return True
        self.plan, self.sizing, self.shapes = before
        return False

    def _has_only_gpu_nodes(self) -> bool:
        """Returns whether the job has not asked for GPUs, although it will hold some that nobody else can use."""
        job, wanted = self.plan.config.job, self.request.resource
        if self.plan.config.topology or self.sizing.node.gpus or wanted.gpus == 0 or not wanted.exclusive:
            return False
        site = cluster_for(job.users_options)
        return all(kind.gpus for kind in site.partition(job.queue or None).nodes)

    def _add_the_smallest(self, shapes: Sequence[Shape]) -> None:
        """Adds as many shapes as the site gives a job for, from the smallest up."""
        ordered, base = sorted(shapes, key=lambda s: (s.spread, s.gpus, s.cpus, s.memory_mb)), self.shapes
        # The last call that is not refused has the most shapes, and leaves its job here.
        bisect_left(range(len(ordered)), True, key=lambda last: not self._try([*base, *ordered[: last + 1]]))

    def _try(self, shapes: Sequence[Shape]) -> bool:
        """Sizes the job for these shapes and returns True, unless that is refused."""
        try:
            self._resolve(shapes)
        except Refused:
            return False
        return True

    def _resolve(self, shapes: Sequence[Shape]) -> None:
        tasks = (TaskSpec(f"task.{n}", shape, Recipe((Program(":"),))) for n, shape in enumerate(shapes))
        workflow = Workflow([PipelineSpec("pipeline", (StageSpec("stage", tuple(tasks)),))])
        request = replace(self.request, workflow=workflow)
        self.plan, self.sizing = target.resolve_pool(request, self._here, self._host)
        self.shapes = list(shapes)
