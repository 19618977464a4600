"""Resolves what single tasks come after: from their patterns, objects and references to groups."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from ensemble.exceptions import Refused
from ensemble.model.task import Dependency, StageSpec, TaskSpec
from ensemble.workflow.after import FEW_ENTRIES, Entries, Referred, Wanted, count_of
from ensemble.workflow.groups import GroupTable
from ensemble.workflow.order import shown
from ensemble.workflow.patterns import Pattern
from ensemble.workflow.task_index import Position, TaskIndex
from resource_configs.mistakes import Location

Place = Callable[[str, Location, str], str]
"""Gives `file:line: ` for a task's uid, a location among its fields, and text that is on that line."""


class DependencyRefused(Refused):
    """Refuses what a task comes after. `pipeline` is the uid of that task's."""

    pipeline = ""


class History:
    """Answers for the session that tasks are added to. This one is for a workflow that has not begun."""

    def has_run(self, uid: str) -> bool:
        """Returns whether a task has run to its end, so that it waits for nothing any more."""
        return False

    def awaits_callback(self, stage: StageSpec) -> bool:
        return stage.callback

    def may_wait(self, uid: str, referred: str) -> bool:
        """Returns whether a task is to wait for one whose files it refers to."""
        return True

    def earlier_match(self, uid: str, pattern: str) -> str | None:
        """Returns the group that a task's pattern has matched before, if that is to stay."""
        return None


class Link(NamedTuple):
    """Holds a dependency with the text that it has in the file, which all copies of an entry have in common."""

    dependency: Dependency
    unfilled: str


class Resolver:
    """Resolves the tasks of one set of changes. It shares what it finds among them, and the next changes outdate it."""

    def __init__(
        self,
        index: TaskIndex,
        groups: GroupTable,
        history: History,
        place: Place,
        aliases: Mapping[str, str],
        dropped: Collection[str],
    ) -> None:
        self._index, self._groups, self._history, self._place = index, groups, history, place
        self._aliases, self._dropped = aliases, dropped
        self.given: dict[str, TaskSpec] = {}
        """The tasks that it has resolved, as they were compiled."""
        self.unfilled: dict[str, Sequence[str]] = {}
        """For each of them, the text of each of its dependencies with its placeholders."""
        self._lists: dict[tuple[Entries, str | None], list[Link]] = {}
        """By the entries, and the stage or the pipeline in which they mean that, if not in all."""
        self._matches: dict[tuple[object, str | None], Dependency] = {}
        self._gathers: dict[int, tuple[tuple[str, ...], str]] = {}
        self._members_that_wait: dict[str, tuple[str, Dependency]] = {}
        """For a group, a member whose own pattern matches it."""

    def task(self, task: TaskSpec, own: Position, lenient: bool) -> TaskSpec:
        """Returns a task of the `own` stage, resolved. If `lenient`, it passes over what matches nothing."""
        uid, first = task.uid, task.after[0]
        self.given[uid] = task
        wanted = first if isinstance(first, Wanted) else None
        if self._index.pipelines[own.pipeline].services:
            if wanted:
                raise self.refusal(uid, "after", "a service starts with the job. Leave this out.")
            return replace(task, after=())
        listed = self._listed(uid, wanted.entries, own, lenient) if wanted else []
        links = list(self._without_itself(uid, listed))
        return self.linked(uid, [*links, *self._implied(task, links)], lenient)

    def linked(self, uid: str, links: Iterable[Link], lenient: bool = False) -> TaskSpec:
        """Returns one of the `given` tasks with these dependencies."""
        by_group: dict[str, Link] = {}
        for link in links:
            by_group.setdefault(link.dependency.group, link)
        task, after = self.given[uid], tuple(link.dependency for link in by_group.values())
        self.unfilled[uid] = [link.unfilled for link in by_group.values()]
        wanted = task.after[0].at_least if isinstance(task.after[0], Wanted) else None
        return replace(task, after=after, at_least=self._at_least(uid, wanted, after, lenient))

    def _listed(self, uid: str, entries: Entries, own: Position, lenient: bool) -> list[Link]:
        """Resolves an `after`. A long list is read once for all the tasks to which it means the same."""
        scopes = (None, own.pipeline, own.stage.uid)
        for scope in scopes:
            if (known := self._lists.get((entries, scope))) is not None:
                return known
        named: list[Link] = []
        matched: list[Link] = []
        narrowest, is_shared = 0, len(entries.items) > FEW_ENTRIES
        for number, entry in enumerate(entries.items):
            try:
                if hasattr(entry, "uid"):
                    group = self._task_called(entry)
                    named.append(Link(Dependency(group, self._index.name(group)), ""))
                    continue
                pattern = entry if isinstance(entry, Pattern) else Pattern.parse(entry)
                depth = max(0, 3 - len(pattern.names))
                narrowest = max(narrowest, depth)
                link = Link(self._match(uid, pattern, own, scopes[depth]), pattern.unfilled)
                (matched if pattern.has_star else named).append(link)
            except LookupError as error:
                is_shared = False
                if not lenient:
                    raise self.refusal(uid, "after", str(error), ("after", number)) from None
        links = [*self._merged(named), *matched]
        if is_shared:
            self._lists[entries, scopes[narrowest]] = links
        return links

    def _task_called(self, task: object) -> str:
        """Returns the uid of a `Task`, or of the one that a string from a pickle stands for."""
        uid: str = self._aliases.get(task, str(task)) if isinstance(task, str) else task.uid  # type: ignore[attr-defined]
        if uid not in self._index.tasks and uid not in self._dropped:
            raise LookupError(f"{task!r} is not in the workflow. Add it to a stage of one of its pipelines.")
        if self._index.is_service(uid):
            raise LookupError(f"{task!r} is a service, which runs until the end. Leave it out.")
        return uid

    def _match(self, uid: str, pattern: Pattern, own: Position, scope: str | None) -> Dependency:
        key = (pattern.names, scope)
        known = self._matches.get(key)
        written = known.written if known else str(pattern)
        if earlier := self._history.earlier_match(uid, written):
            return Dependency(earlier, written)
        if known is None:
            meant = Pattern.parse(self._aliases[written]) if written in self._aliases else pattern
            try:
                group = self._groups.add(self._index.matching(meant, own))
            except LookupError as error:
                raise LookupError(f"{written}: {error}" if len(pattern.names) > 1 else error) from None
            known = self._matches[key] = Dependency(group, written)
        return known

    def _merged(self, links: list[Link]) -> list[Link]:
        """Makes one group of many links, so that tasks which have the same ones need not each store them."""
        if len(links) <= FEW_ENTRIES:
            return links
        uids = list(dict.fromkeys(uid for link in links for uid in self._groups.of(link.dependency.group)))
        (first, unfilled), more = links[0], f" and {len(links) - 1:,} more"
        merged = Dependency(self._groups.add(uids), first.written + more, first.implied)
        return [Link(merged, unfilled and unfilled + more)]

    def _without_itself(self, uid: str, links: Iterable[Link]) -> Iterator[Link]:
        for link in links:
            dependency = link.dependency
            if not self._groups.has(dependency.group, uid):
                yield link
                continue
            if dependency.group == uid:
                message = f"'{dependency.written}' matches only this task itself. Name another, or write `after: []`."
                raise self.refusal(uid, "after", message, near=link.unfilled)
            # Found here, since each of N such tasks would need a group of its own before the cycle showed.
            other = self._members_that_wait.setdefault(dependency.group, (uid, dependency))
            if other[0] != uid:
                raise self.refusal(uid, "after", shown(self._index, [(uid, dependency), other]))
            others = [each for each in self._groups.of(dependency.group) if each != uid]
            yield Link(replace(dependency, group=self._groups.add(others)), link.unfilled)

    def _implied(self, task: TaskSpec, listed: Sequence[Link]) -> list[Link]:
        """Returns the dependencies that a task's references add to those that are `listed`."""
        gathered: list[Link] = []
        single: dict[str, list[Link]] = {"own_stage": [], "files": []}
        for each in task.after:
            if not isinstance(each, Referred) or each.kind == "path":
                continue
            if len(each.uids) > 1:
                # The tasks that gather the same have the very same tuple.
                if id(each.uids) not in self._gathers:
                    self._gathers[id(each.uids)] = each.uids, self._groups.add(each.uids)
                group = self._gathers[id(each.uids)][1]
                gathered.append(Link(Dependency(group, each.written, implied=True), each.unfilled))
            elif self._is_to_wait(task.uid, each.uids[0], (*listed, *gathered)):
                dependency = Dependency(each.uids[0], each.written, implied=True)
                single[each.kind].append(Link(dependency, each.unfilled))
        return [*gathered, *self._merged(single["own_stage"]), *self._merged(single["files"])]

    def _is_to_wait(self, uid: str, referred: str, known: Iterable[Link]) -> bool:
        """Returns whether a reference to one task's files adds a dependency to those `known`."""
        if any(self._groups.has(link.dependency.group, referred) for link in known):
            return False
        is_task = referred in self._index.tasks and not self._index.is_service(referred)
        return is_task and self._history.may_wait(uid, referred)

    def _at_least(
        self, uid: str, given: int | str | None, after: Sequence[Dependency], lenient: bool
    ) -> int | None:
        if given is None or (lenient and not after):
            return None
        try:
            return count_of(given, self._groups.size(each.group for each in after), may_grow=lenient)
        except ValueError as error:
            raise self.refusal(uid, "after_at_least", str(error)) from None

    def location(self, uid: str, dependency: Dependency | None) -> tuple[Location, str]:
        """Returns where one of a task's dependencies is among its fields, and text that is on that line."""
        for each in self.given[uid].after if dependency and uid in self.given else ():
            if isinstance(each, Wanted):
                for number, entry in enumerate(each.entries.items):
                    if dependency and str(entry) == dependency.written:
                        return ("after", number), ""
            elif isinstance(each, Referred) and dependency and each.written == dependency.written:
                return each.at, each.unfilled
        return ("after",), ""

    def refusal(
        self, uid: str, key: str, message: str, at: Location = (), near: str = ""
    ) -> DependencyRefused:
        error = DependencyRefused(
            f"{self._place(uid, at or (key,), near)}{self._index.path(uid)}: {key}: {message}"
        )
        error.pipeline = self._index.position_of(uid).pipeline
        return error
