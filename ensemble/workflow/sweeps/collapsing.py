"""Lets the first copy of a sweep stand for all while dependencies are resolved, where nothing tells them apart."""

from collections.abc import Iterable, Iterator, Sequence

from msgspec.structs import replace

from ensemble.model.task import PipelineSpec, StageSpec, Sweep, TaskSpec
from ensemble.workflow import identity
from ensemble.workflow.after import Entries, Referred, Wanted
from ensemble.workflow.groups import GroupTable
from ensemble.workflow.patterns import NamePattern, Pattern, fits
from ensemble.workflow.sweeps.folding import stage_tasks
from ensemble.workflow.sweeps.marks import MARK, may_be_alike, samples, word_mark
from ensemble.workflow.sweeps.walks import all_models, marks_of, sweeps_of


class CopiesDiffer(Exception):
    """One copy of a sweep cannot stand for all after all, as when they come after one another."""


class CollapsedGroups(GroupTable):
    """Puts all copies of a sweep into a group that gets the one which stands for them."""

    def __init__(self, sweeps: dict[str, Sweep]) -> None:
        super().__init__()
        self._sweeps = sweeps
        self._names: dict[tuple[str, ...], str] = {}

    def add(self, uids: Sequence[str]) -> str:
        if self._sweeps.keys().isdisjoint(uids):
            return super().add(uids)
        if (key := tuple(uids)) not in self._names:
            members: dict[str, None] = {}
            for uid in uids:
                members.update(dict.fromkeys(self._sweeps[uid].uids() if uid in self._sweeps else (uid,)))
            self._names[key] = super().add(list(members))
        return self._names[key]


class Collapsed:
    """Holds a workflow with listed tasks, in which a sweep is one task unless some of its copies may be named alone."""

    def __init__(self, pipelines: Sequence[PipelineSpec], lists_all: bool = False) -> None:
        self._original, self._lists_all = pipelines, lists_all
        lists: set[Entries] = set()
        referred: dict[int, tuple[str, ...]] = {}
        for task, _ in all_models(pipelines):
            for each in task.after:
                if isinstance(each, Referred):
                    referred[id(each.uids)] = each.uids
                elif isinstance(each, Wanted):
                    lists.add(each.entries)
        self._patterns = {_last_name(entry) for entries in lists for entry in entries.items}
        self._referred = {identity.number_of(uid) for uids in referred.values() for uid in uids}
        self.sweeps: dict[str, Sweep] = {}
        """Those that one task stands for, by its uid."""
        self.pipelines = [replace(p, stages=tuple(map(self._listed, p.stages))) for p in pipelines]
        self.groups = CollapsedGroups(self.sweeps)

    def restored(self, resolved: Sequence[PipelineSpec]) -> list[PipelineSpec]:
        """Returns the workflow with its sweeps, and with the dependencies that its `pipelines` have been given."""
        return [
            replace(old, stages=tuple(map(self._restored, old.stages, new.stages)))
            for old, new in zip(self._original, resolved, strict=True)
        ]

    def _listed(self, stage: StageSpec) -> StageSpec:
        if isinstance(stage.tasks, tuple):
            return stage
        return replace(stage, tasks=tuple(task for each in sweeps_of(stage) for task in self._tasks(each)))

    def _tasks(self, sweep: Sweep | TaskSpec) -> Iterable[TaskSpec]:
        if isinstance(sweep, TaskSpec):
            return (sweep,)
        if self._lists_all or self._may_be_told_apart(sweep):
            return sweep.copies()
        self.sweeps[sweep.model.uid] = sweep
        return (sweep.copy(0),)

    def _may_be_told_apart(self, sweep: Sweep) -> bool:
        prefix, first, _ = sweep.numbering
        if sweep.size < len(self._patterns):
            return True  # It takes less time to list them than to find out.
        if self._referred and not self._referred.isdisjoint(range(first, first + sweep.size)):
            return True
        name = sweep.model.name or prefix + word_mark(0)
        if sweep.model.name and not MARK.sub("", name):
            columns = marks_of(sweep).columns
            if all("" in samples(columns[each]) for each in MARK.findall(name)):
                return True  # A copy without a name goes by its uid.
        return any(_may_match_some(pattern, name, prefix) for pattern in self._patterns)

    def _restored(self, old: StageSpec, new: StageSpec) -> StageSpec:
        if isinstance(old.tasks, tuple):
            return new
        return replace(old, tasks=stage_tasks(self._parts(old, tuple(new.tasks))))

    def _parts(self, old: StageSpec, tasks: Sequence[TaskSpec]) -> Iterator[Sweep | TaskSpec]:
        at = 0
        for each in sweeps_of(old):
            first = tasks[at]
            own = tasks[
                at : at + (1 if isinstance(each, TaskSpec) or first.uid in self.sweeps else each.size)
            ]
            at += len(own)
            if isinstance(each, TaskSpec) or len({(task.after, task.at_least) for task in own}) > 1:
                yield from own
            elif first.uid in self.sweeps and any(self.groups.has(d.group, each.uid(1)) for d in first.after):
                raise CopiesDiffer
            else:
                yield replace(each, model=replace(each.model, after=first.after, at_least=first.at_least))


def _last_name(entry: object) -> NamePattern:
    return (entry if isinstance(entry, Pattern) else Pattern.parse(str(entry))).names[-1]


def _may_match_some(pattern: NamePattern, name: str, uid_prefix: str) -> bool:
    """Returns whether a pattern may match some copies of a sweep and not others. `name` is the model's."""
    if len(pattern) > 1 and fits(MARK.sub("\0", name), pattern):
        return False
    if len(pattern) == 1 and pattern[0].startswith(uid_prefix):
        return True
    if len(pattern) == 1 and not MARK.search(name):
        return False
    return may_be_alike(word_mark(0).join(pattern), name)
