"""Resolves the dependencies of a workflow or of a script's changes, and checks the order that they give."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from msgspec.structs import replace

from ensemble.collector import collector_paused
from ensemble.model.graph import EntryOrder
from ensemble.model.task import Dependency, PipelineSpec, StageSpec, TaskSpec
from ensemble.workflow.after import Referred, Wanted
from ensemble.workflow.compile import Workflow
from ensemble.workflow.entry_graph import EntryOf, by_entry
from ensemble.workflow.groups import GroupTable
from ensemble.workflow.order import Order
from ensemble.workflow.resolver import DependencyRefused, History, Link, Place, Resolver
from ensemble.workflow.sweeps.collapsing import Collapsed, CopiesDiffer
from ensemble.workflow.sweeps.walks import all_models
from ensemble.workflow.task_index import TaskIndex

_MOST_NODES_SEARCHED = 200_000
"""How far the graph is searched to see whether a warning is due."""


class Change(NamedTuple):
    """Holds a pipeline that is new or revised, and the positions of its stages that have just been compiled."""

    pipeline: PipelineSpec
    positions: Sequence[int]

    @classmethod
    def whole(cls, pipeline: PipelineSpec) -> "Change":
        return cls(pipeline, range(len(pipeline.stages)))


class Dependencies:
    """Turns the `Wanted` and `Referred` in compiled tasks into groups, and refuses what could never run."""

    def __init__(
        self,
        history: History | None = None,
        place: Place = lambda uid, at, near: "",
        groups: GroupTable | None = None,
    ) -> None:
        self.index = TaskIndex()
        self.groups = groups or GroupTable()
        self._unfilled: dict[str, Sequence[str]] = {}
        """For each task of the last changes, the text of each of its dependencies with its placeholders."""
        self.aliases: Mapping[str, str] = {}
        """The uids that objects had before they took those of a session that is resumed."""
        self._history, self._place = history or History(), place
        self._order = Order(self.index, self.groups, self._history.has_run)
        self._unread: dict[str, PipelineSpec] = {}
        self._dropped: set[str] = set()
        """The tasks that a script has taken out. What comes after one no longer waits for it."""
        self._in_use = False
        self._warnings: dict[str, str] = {}
        self._warned: set[str] = set()

    def learn(self, pipeline: PipelineSpec) -> None:
        """Takes note of a pipeline as it is now, with nothing to resolve."""
        self._unread[pipeline.uid] = pipeline

    def resolve(self, changes: Sequence[Change]) -> list[PipelineSpec]:
        """Returns the changed pipelines with their dependencies resolved.

        If it raises `DependencyRefused`, it has forgotten all of these changes.
        """
        pipelines = [change.pipeline for change in changes]
        stages = [pipeline.stages[i] for pipeline, positions in changes for i in positions]
        self._in_use = self._in_use or any(task.after for stage in stages for task in stage.tasks)
        if not self._in_use:
            self._unread.update((pipeline.uid, pipeline) for pipeline in pipelines)
            return pipelines
        index = self.index
        index.update(list(self._unread.values()))
        self._unread.clear()
        before = {pipeline.uid: index.pipelines.get(pipeline.uid) for pipeline in pipelines}
        warnings = dict(self._warnings)
        self._dropped.update(index.update(pipelines))
        resolver = Resolver(index, self.groups, self._history, self._place, self.aliases, self._dropped)
        try:
            tasks = {task.uid: task for change in changes for task in self._tasks(change, resolver)}
            pipelines = self._with(tasks, pipelines)
            roots = [stage.uid for stage in stages]
            if next(self._order.cycles(roots), None):
                pipelines = self._with(self._without_cycles(roots, resolver), pipelines)
                self._refuse_cycle(roots, resolver)
            self._warn_of_paths(resolver.given)
        except DependencyRefused:
            index.forget([uid for uid, old in before.items() if old is None])
            index.update([old for old in before.values() if old])
            self._warnings = warnings
            raise
        self._unfilled = resolver.unfilled
        return pipelines

    def groups_of(self, tasks: Iterable[TaskSpec]) -> dict[str, tuple[str, ...]]:
        """Returns the members of the groups that these tasks come after."""
        members = self.groups.members
        named = (each.group for task in tasks for each in task.after) if members else ()
        return {group: members[group] for group in named if group in members}

    def entry_graph(
        self, entry_of: EntryOf | None = None, sizes: Mapping[str, int] | None = None
    ) -> list[EntryOrder]:
        """Sums up the dependencies of the last changes. `sizes` has the tasks that stand for whole sweeps."""
        return by_entry(self.index, self.groups, self._unfilled, entry_of, sizes or {})

    def new_warnings(self) -> list[str]:
        """Returns the warnings that it has not returned before. There is at most one of a kind."""
        new = [text for kind, text in self._warnings.items() if kind not in self._warned]
        self._warned.update(self._warnings)
        return new

    def _with(self, tasks: Mapping[str, TaskSpec], pipelines: list[PipelineSpec]) -> list[PipelineSpec]:
        """Puts these tasks into the pipelines and the index, in place of those with their uids."""
        touched = {self.index.tasks[uid][1] for uid in tasks}

        def revised(stage: StageSpec) -> StageSpec:
            if stage.uid not in touched:
                return stage
            return replace(stage, tasks=tuple(tasks.get(task.uid, task) for task in stage.tasks))

        owners = {self.index.stages[stage].pipeline for stage in touched}
        new = {p.uid: replace(p, stages=tuple(map(revised, p.stages))) for p in pipelines if p.uid in owners}
        self.index.update(list(new.values()))
        return [new.get(pipeline.uid, pipeline) for pipeline in pipelines]

    def _tasks(self, change: Change, resolver: Resolver) -> Iterator[TaskSpec]:
        pipeline, positions = change
        # A callback may yet make the task that is meant. The stages behind it are read again when it has run.
        unsettled = range(max(0, min(positions, default=0) - 1), len(pipeline.stages))
        callback = next((i for i in unsettled if self._history.awaits_callback(pipeline.stages[i])), None)
        for position in positions:
            own = self.index.stages[pipeline.stages[position].uid]
            for task in own.stage.tasks:
                if task.after and isinstance(task.after[0], Wanted | Referred):
                    yield resolver.task(task, own, lenient=callback is not None and position > callback)

    def _without_cycles(self, roots: Sequence[str], resolver: Resolver) -> dict[str, TaskSpec]:
        """Returns the tasks whose references to other pipelines close a cycle, without the waits that do.

        Such references did not wait in the first release, so the workflow has to run all the same.
        """
        freed: dict[str, TaskSpec] = {}
        for component in self._order.cycles_of_references(roots):
            inside = set(component)
            rest: dict[str, str | None] = {}
            for uid in filter(resolver.unfilled.__contains__, component):
                links = []
                for each, unfilled in zip(
                    self.index.tasks[uid][0].after, resolver.unfilled[uid], strict=True
                ):
                    group: str | None = each.group
                    if each.group in inside and self._order.may_yield(uid, each):
                        if each.group not in rest:
                            outside = [other for other in self.groups.of(each.group) if other not in inside]
                            rest[each.group] = self.groups.add(outside) if outside else None
                        group = rest[each.group]
                        self._warn_of_cycle(uid, each, resolver)
                    if group:
                        links.append(Link(replace(each, group=group), unfilled))
                freed[uid] = resolver.linked(uid, links)
        return freed

    def _warn_of_cycle(self, uid: str, dependency: Dependency, resolver: Resolver) -> None:
        if "cycle" not in self._warnings:
            self._warnings["cycle"] = (
                f"{self._place(uid, *resolver.location(uid, dependency))}{self.index.path(uid)} cannot wait for "
                f"all that {dependency.written} names, since that would make a cycle. The files may not be there "
                "yet when it starts."
            )

    def _refuse_cycle(self, roots: Sequence[str], resolver: Resolver) -> None:
        if (component := next(self._order.cycles(roots), None)) is None:
            return
        inside, changed, tasks = set(component), set(roots), self.index.tasks

        def blame(uid: str) -> tuple[bool, bool, bool]:
            """Prefers a task that has just been compiled, and whose own `after` leads into the cycle."""
            leading = [each for each in tasks[uid][0].after if each.group in inside]
            return tasks[uid][1] in changed, bool(leading), not all(each.implied for each in leading)

        uid = max(filter(tasks.__contains__, component), key=blame)
        dependency, message = self._order.explain(uid, inside)
        at, near = resolver.location(uid, dependency)
        raise resolver.refusal(uid, str(at[0]) if at else "after", message, at, near)

    def _warn_of_paths(self, given: Mapping[str, TaskSpec]) -> None:
        """Warns of a task that is given the sandbox of one in another pipeline, and may start before that one."""
        searched = 0
        for uid, task in given.items():
            for each in task.after:
                if "path" in self._warnings or searched > _MOST_NODES_SEARCHED:
                    return
                if not isinstance(each, Referred) or each.kind != "path":
                    continue
                other, read = each.uids[0], set[str]()
                if self._history.has_run(other) or self.index.is_service(other) or self.index.is_service(uid):
                    continue
                if other in self.index.tasks and not self._order.comes_after(uid, other, read):
                    self._warnings["path"] = (
                        f"{self._place(uid, each.at, each.unfilled)}{self.index.path(uid)} is given the path "
                        f"{each.written}, but does not wait for that task, which is in another pipeline. If it "
                        f"needs its files, put '{self.index.path(other)}' under `after`."
                    )
                searched += len(read)


def resolve_workflow(workflow: Workflow) -> list[str]:
    """Resolves the dependencies of a whole workflow, in place, and returns the warnings about them."""
    if not any(task.after for task, _ in all_models(workflow.pipelines)):
        return []
    with collector_paused():
        collapsed = Collapsed(workflow.pipelines)
        if collapsed.sweeps:
            with suppress(DependencyRefused, CopiesDiffer):
                return _resolve(workflow, collapsed)
            # A message can name any copy, so it is found among all of them.
            collapsed = Collapsed(workflow.pipelines, lists_all=True)
        return _resolve(workflow, collapsed)


def _resolve(workflow: Workflow, collapsed: Collapsed) -> list[str]:
    dependencies = Dependencies(place=workflow.field_place, groups=collapsed.groups)
    pipelines = dependencies.resolve(list(map(Change.whole, collapsed.pipelines)))
    if (warnings := dependencies.new_warnings()) and collapsed.sweeps:
        raise CopiesDiffer
    workflow.pipelines = collapsed.restored(pipelines)
    sizes = {uid: sweep.size for uid, sweep in collapsed.sweeps.items()}
    workflow.entry_graph = dependencies.entry_graph(workflow.entry_of, sizes)
    workflow.groups = dependencies.groups_of(task for task, _ in all_models(workflow.pipelines))
    return warnings
