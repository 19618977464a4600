"""Resolves what tasks come after, for YAML and for scripts: from patterns, objects and references to groups."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from math import ceil
from typing import NamedTuple

from msgspec.structs import replace

from ensemble.collector import collector_paused
from ensemble.exceptions import Refused
from ensemble.model.graph import EntryOrder
from ensemble.model.task import Dependency, PipelineSpec, StageSpec, TaskSpec
from ensemble.text import count
from ensemble.workflow.after import FEW_ENTRIES, Entries, Referred, Wanted
from ensemble.workflow.compile import Workflow
from ensemble.workflow.entry_graph import EntryOf, by_entry
from ensemble.workflow.groups import GroupTable
from ensemble.workflow.order import Order
from ensemble.workflow.patterns import Pattern
from ensemble.workflow.task_index import Position, TaskIndex
from resource_configs.validation import Location

Place = Callable[[str, Location, str], str]
"""Gives `file:line: ` for a task's uid, a location among its fields, and text that is on that line."""
_MOST_NODES_SEARCHED = 200_000
"""How far the graph is searched to see whether a warning is due."""


class Change(NamedTuple):
    """Holds a pipeline that is new or revised, and the positions of its stages that have just been compiled."""

    pipeline: PipelineSpec
    positions: Sequence[int]

    @classmethod
    def whole(cls, pipeline: PipelineSpec) -> "Change":
        return cls(pipeline, range(len(pipeline.stages)))


class DependencyRefused(Refused):
    """Refuses what a task comes after. `pipeline` is the uid of that task's."""

    pipeline = ""


class History:
    """Answers for the session that tasks are added to. This one is for a workflow that has not begun."""

    def is_done(self, uid: str) -> bool:
        return False

    def awaits_callback(self, stage: StageSpec) -> bool:
        return stage.callback

    def may_wait(self, uid: str, referred: str) -> bool:
        """Returns whether a task is to wait for one whose files it refers to."""
        return True

    def earlier_match(self, uid: str, pattern: str) -> str | None:
        """Returns the group that a task's pattern has matched before, if that is to stay."""
        return None


class _Link(NamedTuple):
    """Holds a dependency with the text that it has in the file, which all copies of an entry have in common."""

    dependency: Dependency
    unfilled: str


@dataclass
class _Batch:
    """Holds what is known only while some changes are being resolved, since the next ones may outdate it."""

    lists: dict[tuple[Entries, str | None], list[_Link]] = field(default_factory=dict)
    """By the entries, and the stage or the pipeline in which they mean that, if not in all."""
    matches: dict[tuple[object, str | None], Dependency] = field(default_factory=dict)
    gathers: dict[int, tuple[tuple[str, ...], str]] = field(default_factory=dict)
    members_that_wait: dict[str, tuple[str, Dependency]] = field(default_factory=dict)
    """For a group, a member whose own pattern matches it."""
    given: dict[str, TaskSpec] = field(default_factory=dict)
    """The tasks that have something to resolve, as they were compiled."""


class Dependencies:
    """Turns the `Wanted` and `Referred` in compiled tasks into groups, and refuses what could never run."""

    def __init__(self, history: History | None = None, place: Place = lambda uid, at, near: "") -> None:
        self.index = TaskIndex()
        self.groups = GroupTable()
        self._unfilled: dict[str, Sequence[str]] = {}
        """For each task of the last changes, the text of each of its dependencies with its placeholders."""
        self.aliases: Mapping[str, str] = {}
        """The uids that objects had before they took those of a session that is resumed."""
        self._history, self._place = history or History(), place
        self._order = Order(self.index, self.groups, self._history.is_done)
        self._unread: dict[str, PipelineSpec] = {}
        self._dropped: set[str] = set()
        """The tasks that a script has taken out. What comes after one no longer waits for it."""
        self._batch = _Batch()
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
        self._unfilled = {}
        try:
            tasks = {task.uid: task for change in changes for task in self._tasks(change)}
            pipelines = self._with(tasks, pipelines)
            roots = [stage.uid for stage in stages]
            if next(self._order.cycles(roots), None):
                pipelines = self._with(self._without_cycles(roots, tasks), pipelines)
                self._refuse_cycles(roots)
            self._warn_of_paths()
        except DependencyRefused:
            index.forget([uid for uid, old in before.items() if old is None])
            index.update([old for old in before.values() if old])
            self._warnings = warnings
            raise
        finally:
            self._batch = _Batch()
        return pipelines

    def groups_of(self, tasks: Iterable[TaskSpec]) -> dict[str, tuple[str, ...]]:
        """Returns the members of the groups that these tasks come after."""
        members = self.groups.members
        named = (each.group for task in tasks for each in task.after) if members else ()
        return {group: members[group] for group in named if group in members}

    def entry_graph(self, entry_of: EntryOf | None = None) -> list[EntryOrder]:
        """Sums up the dependencies of the last changes."""
        return by_entry(self.index, self.groups, self._unfilled, entry_of)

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

    def _tasks(self, change: Change) -> Iterator[TaskSpec]:
        pipeline, positions = change
        # A callback may yet make the task that is meant. The stages behind it are read again when it has run.
        unsettled = range(max(0, min(positions, default=0) - 1), len(pipeline.stages))
        callback = next((i for i in unsettled if self._history.awaits_callback(pipeline.stages[i])), None)
        for position in positions:
            own = self.index.stages[pipeline.stages[position].uid]
            for task in own.stage.tasks:
                if task.after and isinstance(task.after[0], Wanted | Referred):
                    self._batch.given[task.uid] = task
                    yield self._task(task, own, lenient=callback is not None and position > callback)

    def _task(self, task: TaskSpec, own: Position, lenient: bool) -> TaskSpec:
        uid, first = task.uid, task.after[0]
        wanted = first if isinstance(first, Wanted) else None
        if self.index.pipelines[own.pipeline].services:
            if wanted:
                raise self._refusal(uid, "after", "a service starts with the allocation. Leave this out.")
            return replace(task, after=())
        links = self._listed(uid, wanted.entries, own, lenient) if wanted else []
        links = [*self._without_itself(uid, links)]
        links += self._implied(task, links)
        links = list({link.dependency.group: link for link in reversed(links)}.values())[::-1]
        after = tuple(link.dependency for link in links)
        self._unfilled[uid] = [link.unfilled for link in links]
        at_least = self._at_least(uid, wanted.at_least, after, lenient) if wanted else None
        return replace(task, after=after, at_least=at_least)

    def _listed(self, uid: str, entries: Entries, own: Position, lenient: bool) -> list[_Link]:
        """Resolves an `after`. A long list is read once for all the tasks to which it means the same."""
        scopes = (None, own.pipeline, own.stage.uid)
        for scope in scopes:
            if (known := self._batch.lists.get((entries, scope))) is not None:
                return known
        named: list[_Link] = []
        matched: list[_Link] = []
        narrowest, is_shared = 0, len(entries.items) > FEW_ENTRIES
        for number, entry in enumerate(entries.items):
            try:
                if hasattr(entry, "uid"):
                    group = self._task_called(entry)
                    named.append(_Link(Dependency(group, self.index.name(group)), ""))
                    continue
                pattern = entry if isinstance(entry, Pattern) else Pattern.parse(entry)
                depth = max(0, 3 - len(pattern.names))
                narrowest = max(narrowest, depth)
                link = _Link(self._match(uid, pattern, own, scopes[depth]), pattern.unfilled)
                (matched if pattern.has_star else named).append(link)
            except LookupError as error:
                is_shared = False
                if not lenient:
                    raise self._refusal(uid, "after", str(error), ("after", number)) from None
        links = [*self._merged(named), *matched]
        if is_shared:
            self._batch.lists[entries, scopes[narrowest]] = links
        return links

    def _task_called(self, task: object) -> str:
        """Returns the uid of a `Task`, or of the one that a string from a pickle stands for."""
        uid: str = self.aliases.get(task, str(task)) if isinstance(task, str) else task.uid  # type: ignore[attr-defined]
        if uid not in self.index.tasks and uid not in self._dropped:
            raise LookupError(f"{task!r} is not in the workflow. Add it to a stage of one of its pipelines.")
        if self.index.is_service(uid):
            raise LookupError(f"{task!r} is a service, which runs until the end. Leave it out.")
        return uid

    def _match(self, uid: str, pattern: Pattern, own: Position, scope: str | None) -> Dependency:
        key = (pattern.names, scope)
        known = self._batch.matches.get(key)
        written = known.written if known else str(pattern)
        if earlier := self._history.earlier_match(uid, written):
            return Dependency(earlier, written)
        if known is None:
            meant = Pattern.parse(self.aliases[written]) if written in self.aliases else pattern
            try:
                group = self.groups.add(self.index.matching(meant, own))
            except LookupError as error:
                raise LookupError(f"{written}: {error}" if len(pattern.names) > 1 else error) from None
            known = self._batch.matches[key] = Dependency(group, written)
        return known

    def _merged(self, links: list[_Link]) -> list[_Link]:
        """Makes one group of many links, so that tasks which have the same ones need not each store them."""
        if len(links) <= FEW_ENTRIES:
            return links
        uids = list(dict.fromkeys(uid for link in links for uid in self.groups.of(link.dependency.group)))
        (first, unfilled), more = links[0], f" and {len(links) - 1:,} more"
        merged = Dependency(self.groups.add(uids), first.written + more, first.implied)
        return [_Link(merged, unfilled and unfilled + more)]

    def _without_itself(self, uid: str, links: Iterable[_Link]) -> Iterator[_Link]:
        for link in links:
            dependency = link.dependency
            if not self.groups.has(dependency.group, uid):
                yield link
                continue
            if dependency.group == uid:
                message = f"'{dependency.written}' matches only this task itself. Name another, or write `after: []`."
                raise self._refusal(uid, "after", message, near=link.unfilled)
            # Found here, since each of N such tasks would need a group of its own before the cycle showed.
            other = self._batch.members_that_wait.setdefault(dependency.group, (uid, dependency))
            if other[0] != uid:
                raise self._refusal(uid, "after", self._order.shown([(uid, dependency), other]))
            others = [each for each in self.groups.of(dependency.group) if each != uid]
            yield _Link(replace(dependency, group=self.groups.add(others)), link.unfilled)

    def _implied(self, task: TaskSpec, listed: Sequence[_Link]) -> list[_Link]:
        """Returns the dependencies that a task's references add to those that are `listed`."""
        gathered: list[_Link] = []
        single: dict[str, list[_Link]] = {"own_stage": [], "files": []}
        for each in task.after:
            if not isinstance(each, Referred) or each.kind == "path":
                continue
            if len(each.uids) > 1:
                # The tasks that gather the same have the very same tuple.
                if id(each.uids) not in self._batch.gathers:
                    self._batch.gathers[id(each.uids)] = each.uids, self.groups.add(each.uids)
                group = self._batch.gathers[id(each.uids)][1]
                gathered.append(_Link(Dependency(group, each.written, implied=True), each.unfilled))
            elif self._is_to_wait(task.uid, each.uids[0], (*listed, *gathered)):
                dependency = Dependency(each.uids[0], each.written, implied=True)
                single[each.kind].append(_Link(dependency, each.unfilled))
        return [*gathered, *self._merged(single["own_stage"]), *self._merged(single["files"])]

    def _is_to_wait(self, uid: str, referred: str, known: Iterable[_Link]) -> bool:
        """Returns whether a reference to one task's files adds a dependency to those `known`."""
        if any(self.groups.has(link.dependency.group, referred) for link in known):
            return False
        is_task = referred in self.index.tasks and not self.index.is_service(referred)
        return is_task and self._history.may_wait(uid, referred)

    def _at_least(
        self, uid: str, given: int | str | None, after: Sequence[Dependency], lenient: bool
    ) -> int | None:
        if given is None or (lenient and not after):
            return None
        if not after:
            message = "this task comes after no other. Name those that it counts under `after`."
            raise self._refusal(uid, "after_at_least", message)
        total = self.groups.size(each.group for each in after)
        if isinstance(given, str):
            return ceil(Fraction(given.removesuffix("%")) * total / 100)
        if given > total and not lenient:
            message = f"it is {given:,}, and this task comes after {count(total, 'task')}. Lower it."
            raise self._refusal(uid, "after_at_least", message)
        return given

    def _without_cycles(self, roots: Sequence[str], tasks: Mapping[str, TaskSpec]) -> dict[str, TaskSpec]:
        """Returns the tasks whose references to other pipelines close a cycle, without the waits that do.

        Such references did not wait in the first release, so the workflow has to run all the same.
        """
        freed: dict[str, TaskSpec] = {}
        for component in self._order.cycles_of_references(roots):
            inside = set(component)
            rest: dict[str, str | None] = {}
            for uid in filter(tasks.__contains__, component):
                links = []
                for each, unfilled in zip(tasks[uid].after, self._unfilled[uid], strict=True):
                    group: str | None = each.group
                    if each.group in inside and self._order.may_yield(uid, each):
                        if each.group not in rest:
                            outside = [other for other in self.groups.of(each.group) if other not in inside]
                            rest[each.group] = self.groups.add(outside) if outside else None
                        group = rest[each.group]
                        self._warn_of_cycle(uid, each)
                    if group:
                        links.append(_Link(replace(each, group=group), unfilled))
                after = tuple(link.dependency for link in links)
                self._unfilled[uid] = [link.unfilled for link in links]
                given = getattr(self._batch.given[uid].after[0], "at_least", None)
                freed[uid] = replace(
                    tasks[uid], after=after, at_least=self._at_least(uid, given, after, False)
                )
        return freed

    def _warn_of_cycle(self, uid: str, dependency: Dependency) -> None:
        if "cycle" not in self._warnings:
            self._warnings["cycle"] = (
                f"{self._place(uid, *self._location(uid, dependency))}{self.index.path(uid)} cannot wait for all "
                f"that {dependency.written} names, since that would make a cycle. The files may not be there yet "
                "when it starts."
            )

    def _refuse_cycles(self, roots: Sequence[str]) -> None:
        for component in self._order.cycles(roots):
            inside, changed, tasks = set(component), set(roots), self.index.tasks

            def fitness(uid: str, inside: set[str] = inside) -> tuple[bool, bool, bool]:
                """Prefers to blame a task that has just been compiled, and whose `after` leads into the cycle."""
                leading = [each for each in tasks[uid][0].after if each.group in inside]  # noqa: B023
                return tasks[uid][1] in changed, bool(leading), not all(e.implied for e in leading)  # noqa: B023

            uid = max((node for node in component if node in tasks), key=fitness)
            dependency, message = self._order.explain(uid, component)
            at, near = self._location(uid, dependency)
            raise self._refusal(uid, str(at[0]) if at else "after", message, at, near)

    def _location(self, uid: str, dependency: Dependency | None) -> tuple[Location, str]:
        """Returns where one of a task's dependencies is among its fields, and text that is on that line."""
        for each in self._batch.given[uid].after if dependency and uid in self._batch.given else ():
            if isinstance(each, Wanted):
                for number, entry in enumerate(each.entries.items):
                    if dependency and str(entry) == dependency.written:
                        return ("after", number), ""
            elif isinstance(each, Referred) and dependency and each.written == dependency.written:
                return each.at, each.unfilled
        return ("after",), ""

    def _warn_of_paths(self) -> None:
        """Warns of a task that is given the sandbox of one in another pipeline, and may start before that one."""
        searched = 0
        for uid, task in self._batch.given.items():
            for each in task.after:
                if "path" in self._warnings or searched > _MOST_NODES_SEARCHED:
                    return
                if not isinstance(each, Referred) or each.kind != "path":
                    continue
                other, read = each.uids[0], set[str]()
                if self._history.is_done(other) or self.index.is_service(other) or self.index.is_service(uid):
                    continue
                if other in self.index.tasks and not self._order.comes_after(uid, other, read):
                    self._warnings["path"] = (
                        f"{self._place(uid, each.at, each.unfilled)}{self.index.path(uid)} is given the path "
                        f"{each.written}, but does not wait for that task, which is in another pipeline. If it "
                        f"needs its files, put '{self.index.path(other)}' under `after`."
                    )
                searched += len(read)

    def _refusal(
        self, uid: str, key: str, message: str, at: Location = (), near: str = ""
    ) -> DependencyRefused:
        error = DependencyRefused(
            f"{self._place(uid, at or (key,), near)}{self.index.path(uid)}: {key}: {message}"
        )
        error.pipeline = self.index.position_of(uid).pipeline
        return error


def resolve_workflow(workflow: Workflow) -> list[str]:
    """Resolves the dependencies of a whole workflow, in place, and returns the warnings about them."""
    dependencies = Dependencies(place=workflow.field_place)
    with collector_paused():
        pipelines = dependencies.resolve(list(map(Change.whole, workflow.pipelines)))
        workflow.entry_graph = dependencies.entry_graph(workflow.entry_of)
    workflow.pipelines = pipelines
    workflow.groups = dependencies.groups_of(t for p in pipelines for s in p.stages for t in s.tasks)
    return dependencies.new_warnings()
