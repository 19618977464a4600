"""Matches a script's pipelines with its session's stage by stage, as callbacks make them, and translates their uids.

The keys are those of `model/key.py`. A stage is matched when it begins, since until then a callback may change it.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from ensemble.client.manager.script_uids import substituted
from ensemble.journal.state import SessionState
from ensemble.model.graph import group_name, members_of
from ensemble.model.key import numbered, task_labels
from ensemble.model.task import Dependency, PipelineSpec, StageSpec, TaskSpec
from ensemble.workflow import identity
from ensemble.workflow.work import without_digests

_NEW = "new"
"""Stands for the uid of a task that the session does not have, until it is given one."""


@dataclass
class _Counterpart:
    """Holds the stages of a stored pipeline by their keys, and how far the script's has been matched with them."""

    stages: dict[tuple[str, int], StageSpec]
    names: Counter[str] = field(default_factory=Counter)
    matched: int = 0
    positions: dict[str, int] = field(default_factory=dict)
    """Of the stored stages, by their uids."""
    furthest: int = 0


class Recognition:
    """Finds the session's uid for each one that a batch is compiled with. `compiled` holds that batch as it grows."""

    def __init__(self, stored: Sequence[PipelineSpec], compiled: SessionState, shared: str) -> None:
        self.uids: dict[str, str] = {}
        """Those that have been found."""
        self.groups: dict[str, tuple[str, ...]] = {}
        """The groups that the translated tasks come after."""
        self.moved_back: set[str] = set()
        """The stages that now come after one that they used to come before."""
        self._compiled, self._shared = compiled, shared
        self._stored = dict(zip(numbered(map(_label, stored)), stored, strict=True))
        self._labels: Counter[str | None] = Counter()
        self._counterparts: dict[str, _Counterpart] = {}
        self._guesses: dict[str, str] = {}
        self._group_names: dict[str, str | None] = {}

    def add(self, pipeline: PipelineSpec) -> None:
        label = _label(pipeline)
        stored = self._stored.get((label, self._labels[label]))
        self._labels[label] += 1
        if stored:
            self.uids |= _pairs([(pipeline.uid, stored.uid)])
        stages = stored.stages if stored else ()
        keys = numbered(stage.name for stage in stages)
        positions = {stage.uid: position for position, stage in enumerate(stages)}
        self._counterparts[pipeline.uid] = _Counterpart(
            dict(zip(keys, stages, strict=True)), positions=positions
        )

    def match(self, pipeline: str, count: int) -> None:
        """Matches a pipeline's first `count` stages, which no longer change."""
        counterpart = self._counterparts[pipeline]
        for stage in self._compiled.pipelines[pipeline].stages[counterpart.matched : count]:
            self.uids |= _in_stage(stage.spec, counterpart, counterpart.names)
            counterpart.matched += 1
            position = counterpart.positions.get(self.uids.get(stage.spec.uid, ""), counterpart.furthest)
            if position < counterpart.furthest:
                self.moved_back.add(stage.spec.uid)
            counterpart.furthest = max(counterpart.furthest, position)

    def forget_guesses(self) -> None:
        """Takes note that a callback has changed stages which have not begun."""
        self._guesses.clear()
        self._group_names.clear()

    def finish(self, new_uid: Callable[[str], str]) -> list[PipelineSpec]:
        """Matches all that is left, gives what is new its uid, and returns the batch with the session's uids."""
        pipelines = list(self._compiled.pipeline_specs())
        for pipeline in pipelines:
            self.match(pipeline.uid, len(pipeline.stages))
            stages = pipeline.stages
            for uid in (pipeline.uid, *(s.uid for s in stages), *(t.uid for s in stages for t in s.tasks)):
                if uid not in self.uids:
                    self.uids[uid] = new_uid(uid)
        self.forget_guesses()
        self.groups.clear()

        def translated(stage: StageSpec) -> StageSpec:
            return replace(stage, uid=self.uids[stage.uid], tasks=tuple(map(self.translated, stage.tasks)))

        return [replace(p, uid=self.uids[p.uid], stages=tuple(map(translated, p.stages))) for p in pipelines]

    def translated(self, task: TaskSpec) -> TaskSpec:
        """Returns a task as it would be in the session."""
        after = tuple(filter(None, map(self._dependency, task.after)))
        task = substituted(task, lambda uid, word: self._uid(uid), self._shared)
        return replace(task, uid=self._uid(task.uid), after=after)

    def _dependency(self, dependency: Dependency) -> Dependency | None:
        compiled = self._compiled
        if dependency.group not in self._group_names:
            # A callback may have taken a member out, and its uid can be another task's in the session.
            present = (uid for uid in members_of(dependency.group, compiled.groups) if uid in compiled.tasks)
            members = tuple(map(self._uid, present))
            name = self._group_names[dependency.group] = group_name(members) if members else None
            if name and len(members) > 1:
                self.groups[name] = members
        if (name := self._group_names[dependency.group]) is None:
            return None
        written = identity.IN_TEXT.sub(lambda found: self._uid(found[0]), dependency.written)
        return replace(dependency, group=name, written=written)

    def _uid(self, uid: str) -> str:
        """Returns the session's uid. For a task whose stage has not begun, that is the one it would get now."""
        if known := self.uids.get(uid) or self._guesses.get(uid):
            return known
        task = self._compiled.tasks.get(uid)
        pipeline = task.stage.pipeline if task else None
        # The tasks of earlier batches have the session's uids already.
        if pipeline is None or self._compiled.pipelines.get(pipeline.spec.uid) is not pipeline:
            return uid
        counterpart = self._counterparts[pipeline.spec.uid]
        names = counterpart.names.copy()
        for stage in pipeline.stages[counterpart.matched :]:
            self._guesses |= dict.fromkeys((each.uid for each in stage.spec.tasks), _NEW)
            self._guesses |= _in_stage(stage.spec, counterpart, names)
        return self._guesses.setdefault(uid, _NEW)


def _label(pipeline: PipelineSpec) -> str | None:
    return None if pipeline.services else pipeline.name


def _in_stage(stage: StageSpec, counterpart: _Counterpart, names: Counter[str]) -> dict[str, str]:
    """Returns the session's uids for a stage and its tasks. `names` counts the stages before it, and then this one."""
    stored = counterpart.stages.get((stage.name, names[stage.name]))
    names[stage.name] += 1
    chosen = {task.uid: task.uid for task in stage.tasks if identity.number_of(task.uid) is None}
    if stored is None:
        return chosen
    has_digests = all(task.call.code for task in stored.tasks if task.call)
    known = dict(_task_keys(stored, has_digests))
    tasks = ((uid, known[key]) for key, uid in _task_keys(stage, has_digests) if key in known)
    return _pairs([(stage.uid, stored.uid), *tasks]) | chosen


def _pairs(pairs: Iterable[tuple[str, str]]) -> dict[str, str]:
    """Leaves out the uids that a script has chosen: such an object is known by its uid, and keeps it."""
    return {own: stored for own, stored in pairs if None not in map(identity.number_of, (own, stored))}


def _task_keys(stage: StageSpec, has_digests: bool) -> Iterator[tuple[Hashable, str]]:
    """Yields each task's key and uid. The uids in a command do not count, since they differ on the two sides."""
    if not has_digests:
        stage = replace(stage, tasks=tuple(map(without_digests, stage.tasks)))
    labels = (
        (name, identity.IN_TEXT.sub("", repr(rest))) for name, rest in task_labels(stage, by_values=False)
    )
    return zip(numbered(labels), (task.uid for task in stage.tasks), strict=True)
