"""Makes a seed's workflow and settings, and the changes that its script makes later."""

from itertools import count, islice

from msgspec.structs import replace

from ensemble.journal.records import FORMAT
from ensemble.model.graph import group_name
from ensemble.model.job import JobRequest
from ensemble.model.shape import RankShape, Shape
from ensemble.model.task import (
    Dependency,
    FilePlace,
    PipelineSpec,
    RunningLimit,
    StageSpec,
    TaskSpec,
    Transfer,
)
from ensemble.session.config import Config
from ensemble.session.messages import Submit
from launch_methods.base import Settings
from launch_methods.recipe import Program, Recipe
from tests.support.simulator import sweeps
from tests.support.simulator.edited_file import EditedFile
from tests.support.simulator.pools import RandomPools

SERVICE = "service"
_COPY = (Transfer("copy", FilePlace("task", "a"), FilePlace("task", "b")),)
_SINGLE, _RECIPE = Shape((RankShape(),)), Recipe((Program("x"),))
_CHECKPOINTING = Recipe((Program("x"),), checkpoint_signal="USR1", checkpoint_before=20)


class Workflows:
    """Makes mostly small workflows, since most faults need few tasks and many seeds."""

    def __init__(self, random, is_restricted, is_edited, has_pools, has_sweeps):
        """With `is_restricted`, tasks may come after others or have limits, and the run may have `max_failures`.

        With `is_edited`, the workflow is a `file` that its user changes. With `has_sweeps`, some tasks have copies.
        """
        self._random, self._numbers = random, count()
        self.user = random.choice(
            ["yaml", "yaml", "detached", "script", "script", "executor"] + ["detached"] * 2 * has_pools
        )
        if is_edited:
            self.user = random.choice(["yaml", "detached"])
        self.is_edited, self.file = is_edited, None
        self._has_sweeps = has_sweeps and self.user != "script"  # Its objects are listed.
        self._size = 3 if self._chance(0.2 if has_pools else 0.05) else 1
        self._is_plain = self._chance(0.25)
        """Whether most tasks are short and alike, and so can be prefetched."""
        self.task_seconds = 0.01 if self._is_plain else random.choice([0.2, 2, 20] + [20] * has_pools)
        self._nodes = random.randint(2, 3)
        self._has_service = self._chance(0.15) and not has_pools
        self._pools = RandomPools(random, self._nodes) if has_pools else None
        self.additions_left = 1 + self._size
        self._has_after = is_restricted and self._chance(0.8)
        self._has_limits = is_restricted and self._chance(0.6)
        self.groups = {}
        """All groups that the tasks made so far come after."""
        self._earlier = []
        """The uids of all those tasks. Each comes only after earlier ones, so there is no cycle."""

    def config(self, now, site):
        random, is_executor = self._random, self.user == "executor"
        job = JobRequest(
            "slurm", "simulated", self._nodes, random.choice([1, 1, 20]), submit_from_jobs=self._chance(0.7)
        )
        config = Config(
            FORMAT, "simulated", now, "simulated.machine", "/", site.described(job), Settings("srun"), None, False,
            on_failure=random.choice(["continue", "continue", "stop_pipeline", "abort"]),
            idle_seconds=2 if is_executor else 0,
            max_allocations=random.choice([1, 3, 3]),
            adaptive=self.user in ("script", "executor"),
            ends_with_client=is_executor,
            max_failures=random.choice([0, 0, 1, 3]) if self._has_limits else 0,
        )  # fmt: skip
        return self._pools.added_to(config) if self._pools else config

    def first_pipelines(self):
        made = [self.pipeline() for _ in range(self._random.randint(1, self._size + self._chance(0.5)))]
        if self._has_service:
            stage = StageSpec("all", (TaskSpec(SERVICE, _SINGLE, _RECIPE),))
            made.append(PipelineSpec("services", (stage,), services=True))
        if self.is_edited:
            self.file = EditedFile(self, self._random, made)
        return made

    def pipeline(self):
        stages = tuple(self.stage() for _ in range(self._random.randint(1, self._size + self._chance(0.6))))
        return PipelineSpec(f"p{next(self._numbers)}", stages)

    def stage(self):
        most = (10 if self._is_plain else 2) + 2 * (self._size - 1)
        tasks = tuple(each for _ in range(self._random.randint(1, most)) for each in self._copies())
        return StageSpec(
            f"s{next(self._numbers)}", tasks, callback=self.user == "script" and self._chance(0.5)
        )

    def task(self):
        spec = self._restricted(self._unrestricted_task())
        return self._pools.placed(spec) if self._pools else spec

    def submission(self, known):
        """Returns a request whose one task has a name that no other has. It may come after a `known` uid."""
        after = (Dependency(self._random.choice(self.file.tasks).uid, "*"),) if self.file else ()
        after = tuple(each for each in after if each.group in known)
        return Submit((TaskSpec("", _SINGLE, _RECIPE, f"submit{next(self._numbers)}", after=after),))

    def _copies(self):
        """Returns a task, or the copies of a sweep."""
        model = self.task()
        if not (self._has_sweeps and self._chance(0.2 if self._is_plain else 0.6)):
            return [model]
        numbers = [int(model.uid[1:]), *islice(self._numbers, self._random.choice([1, 3, 8, 14]))]
        copies = [sweeps.copy_of(model, number) for number in numbers]
        self._earlier += (each.uid for each in copies[1:])
        return copies

    def _chance(self, probability):
        return self._random.random() < probability

    def _restricted(self, spec):
        """Returns the task with what it comes after, and its limits."""
        random = self._random
        if self._has_after and self._earlier and self._chance(0.6):
            groups = [self._group() for _ in range(random.choice([1, 1, 2]))]
            # A script can remove tasks, and the session has to get done without them.
            size = len({uid for members in groups for uid in members}) * (self.user in ("yaml", "detached"))
            after = tuple(Dependency(group_name(members), "*") for members in groups)
            spec = replace(spec, after=after, at_least=random.choice([None, None, random.randint(0, size)]))
        if self._has_limits and self._chance(0.8):
            spec = replace(spec, limit=random.choice([RunningLimit("a", 1), RunningLimit("b", 3)]))
        if self._has_limits and spec.retries and spec.shape.ranks == 1 and self._chance(0.5):
            spec = replace(spec, shape=Shape((RankShape(memory_mb=300),)), retry_memory=2)
        self._earlier.append(spec.uid)
        return spec

    def _group(self):
        members = self._random.sample(self._earlier, self._random.randint(1, min(4, len(self._earlier))))
        if len(members) > 1:
            self.groups.setdefault(group_name(members), tuple(members))
        return members

    def _unrestricted_task(self):
        choice, number = self._random.choice, next(self._numbers)
        if self._is_plain and self._chance(0.9):
            return TaskSpec(f"t{number}", _SINGLE, _RECIPE, retries=number % 2)
        ranks = min(choice([1, 1, 1, 2, 3, 5]), 2 * self._nodes - self._has_service)
        return TaskSpec(
            f"t{number}",
            Shape((RankShape(ranks),), priority=choice([0, 0, 1])),
            choice([_RECIPE, _RECIPE, _RECIPE, _CHECKPOINTING]),
            fatal=self._chance(0.03),
            retries=choice([0, 0, 1, 3]),
            timeout=choice([0, 0, 21]),
            stall_timeout=choice([0, 0, 0, 11]),
            duration=choice([0, 0, 0, 30]),
            inputs=_COPY * self._chance(0.3),
            outputs=_COPY * self._chance(0.3),
            stage_on_error=self._chance(0.5),
            colocate=choice(["", "", "", "label", f"t{number + self._random.randint(-3, 3)}"]),
            exclusive=self._chance(0.1),
        )
