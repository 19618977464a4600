"""Plays a workflow's file, which its user edits between incremental runs."""

from msgspec.structs import replace

from ensemble.model.graph import Graph, group_name, members_of
from ensemble.model.shape import RankShape, Shape
from ensemble.model.task import Dependency
from launch_methods.recipe import Program


class EditedFile:
    """Holds the pipelines as they are written now. A task keeps its uid, and its command tells its versions apart."""

    def __init__(self, workflows, random, pipelines):
        self._workflows, self._random, self.pipelines = workflows, random, pipelines
        self._versions = 0

    @property
    def tasks(self):
        return [task for stage in self._stages for task in stage.tasks]

    def change(self):
        """Makes one random edit, unless that would give a cycle."""
        before = self.pipelines
        edits = (self._change_work, self._change_work, self._change_needs, self._add_task, self._remove_task)
        self._random.choice((*edits, self._add_pipeline, self._reverse_stages))()
        self._drop_unknown_dependencies()
        graph = Graph(self.pipelines, self._workflows.groups)
        if not graph.before.keys() <= set(graph.in_order()):
            self.pipelines = before

    @property
    def _stages(self):
        return [stage for pipeline in self.pipelines if not pipeline.services for stage in pipeline.stages]

    def _change_work(self):
        task, self._versions = self._random.choice(self.tasks), self._versions + 1
        recipe = replace(task.recipe, programs=(Program(f"x{self._versions}"),))
        self._put(task, replace(task, recipe=recipe))

    def _change_needs(self):
        choice, task = self._random.choice, self._random.choice(self.tasks)
        shape = task.shape if task.retry_memory or task.pool else Shape((RankShape(choice([1, 3])),))
        self._put(
            task, replace(task, shape=shape, timeout=choice([0, 21, 50]), limit=choice([None, task.limit]))
        )

    def _add_task(self):
        task = self._random.choice(self.tasks)
        self._put(task, task, self._workflows.task())

    def _remove_task(self):
        if len(self.tasks) > 1:
            self._put(self._random.choice(self.tasks))

    def _add_pipeline(self):
        self.pipelines = [self._workflows.pipeline(), *self.pipelines]

    def _reverse_stages(self):
        self.pipelines = [replace(each, stages=each.stages[::-1]) for each in self.pipelines]

    def _drop_unknown_dependencies(self):
        groups, known = self._workflows.groups, {task.uid for task in self.tasks}
        for task in self.tasks:
            named = {uid for each in task.after for uid in members_of(each.group, groups)}
            if not named <= known:
                left = tuple(sorted(named & known))
                if len(left) > 1:
                    groups.setdefault(group_name(left), left)
                after = (Dependency(group_name(left), "*"),) if left else ()
                self._put(task, replace(task, after=after, at_least=None))

    def _put(self, old, *new):
        """Puts tasks in place of one. A stage or a pipeline that this empties goes too."""

        def stages(pipeline):
            for stage in pipeline.stages:
                if tasks := tuple(each for task in stage.tasks for each in (new if task is old else [task])):
                    yield replace(stage, tasks=tasks)

        pipelines = (replace(each, stages=tuple(stages(each))) for each in self.pipelines)
        self.pipelines = [each for each in pipelines if each.stages]
