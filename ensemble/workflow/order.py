"""Follows what tasks wait for, by `after` and by their stages, and finds where they would wait for each other."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence

from ensemble.model.task import Dependency
from ensemble.workflow import cycles
from ensemble.workflow.groups import GroupTable
from ensemble.workflow.task_index import TaskIndex

_STEPS_SHOWN = 10


class Order:
    """Is the graph of an index's tasks. Its nodes are the uids of tasks and stages, and the names of groups.

    Unlike `model.graph.Graph` it is never built, so a check after a callback reads only what the new tasks wait for.
    """

    def __init__(self, index: TaskIndex, groups: GroupTable, has_run: Callable[[str], bool]) -> None:
        self._index, self._groups, self._has_run = index, groups, has_run

    def before(self, node: str) -> Sequence[str]:
        """Returns the nodes that one directly waits for."""
        index = self._index
        if node in index.tasks:
            if self._has_run(node):
                return ()
            task, stage = index.tasks[node]
            named = [dependency.group for dependency in task.after]
            return [*named, earlier] if (earlier := index.stages[stage].earlier) else named
        if node in index.stages:
            return [task.uid for task in index.stages[node].stage.tasks]
        # A copy that another stands for is in no index, and leads nowhere.
        return list(filter(index.tasks.__contains__, self._groups.members.get(node, ())))

    def cycles(self, roots: Iterable[str]) -> Iterator[list[str]]:
        """Yields each set of nodes that wait for each other, among those that the roots wait for."""
        return cycles.components(roots, self.before)

    def cycles_of_references(self, roots: Iterable[str]) -> Iterator[list[str]]:
        """Yields those sets that stages and references to other pipelines make by themselves, without `after`."""

        def before(node: str) -> Sequence[str]:
            task = self._index.tasks[node][0] if node in self._index.tasks else None
            others = {each.group for each in task.after if not self.may_yield(node, each)} if task else ()
            return [each for each in self.before(node) if each not in others]

        return cycles.components(roots, before)

    def may_yield(self, uid: str, dependency: Dependency) -> bool:
        """Returns whether a dependency is implied by a reference to another pipeline, which once did not wait."""
        tasks, member = self._index.tasks, self._groups.of(dependency.group)[0]
        return dependency.implied and not (member in tasks and tasks[member][1] == tasks[uid][1])

    def comes_after(self, uid: str, other: str, apart: set[str]) -> bool:
        """Returns whether a task waits for an `other`, however indirectly. `apart` gains the nodes that were read."""
        line = [uid]
        for node in line:  # It grows as it is read.
            for each in self.before(node):
                if self._groups.has(each, other):
                    return True
                if each not in apart:
                    apart.add(each)
                    line.append(each)
        return False

    def explain(self, start: str, inside: Collection[str]) -> tuple[Dependency | None, str]:
        """Returns the task `start`'s dependency on a cycle of the nodes `inside`, if it has one, and the refusal."""
        cycle = cycles.shortest_cycle(start, lambda node: filter(inside.__contains__, self.before(node)))
        tasks = self._index.tasks
        steps: list[tuple[str, Dependency | None]] = []
        for node, following in zip(cycle, [*cycle[1:], start], strict=True):
            if node in tasks:
                dependency = next((each for each in tasks[node][0].after if each.group == following), None)
                # One line does for any number of stages in a row.
                if dependency or not steps or steps[-1][1]:
                    steps.append((node, dependency))
        return steps[0][1], shown(self._index, steps)


def shown(index: TaskIndex, steps: Sequence[tuple[str, Dependency | None]]) -> str:
    """Returns the refusal of a cycle. Each step is a task, and its dependency on the next; None is a stage's."""
    path, lines = index.path, []
    for number, (uid, dependency) in enumerate(steps):
        if number < _STEPS_SHOWN or number >= len(steps) - 2:
            other = path(steps[(number + 1) % len(steps)][0])
            if dependency is None:
                lines.append(f"  {path(uid)} is in a later stage than {other}")
            else:
                reason = dependency.written if dependency.implied else f"after: {dependency.written}"
                lines.append(f"  {path(uid)} comes after {other} ({reason})")
        elif number == _STEPS_SHOWN:
            lines.append(f"  ... {len(steps) - _STEPS_SHOWN - 2:,} more ...")
    first = "this makes a cycle, in which no task could start. Remove one of its dependencies:"
    return "\n".join([first, *lines])
