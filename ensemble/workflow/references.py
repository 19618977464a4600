"""Turns what a task says about other tasks, by name or uid, into paths and uids. The pilot sees only those."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from posixpath import join
from typing import NamedTuple

from msgspec.structs import replace

from ensemble.exceptions import Refused
from ensemble.model.task import FilePlace, PipelineSpec, StageSpec, Sweep, TaskSpec, Transfer
from ensemble.workflow import naming
from ensemble.workflow.after import Referred
from ensemble.workflow.session_uids import SessionUids
from ensemble.workflow.sweeps import walks
from launch_methods.recipe import Part, Word
from resource_configs.errors import suggest


def path_of(pipeline: PipelineSpec, stage: StageSpec, task: TaskSpec) -> str:
    return "/".join(part.name or part.uid for part in (pipeline, stage, task))


def short_path_of(pipeline: PipelineSpec, stage: StageSpec, task: TaskSpec) -> str:
    """Returns a task's path from its first part that has a name. It still selects the task."""
    return path_of(pipeline, stage, task).split("/", 0 if pipeline.name else 1 if stage.name else 2)[-1]


class _Entry(NamedTuple):
    """Holds a task with its pipeline, and the position of its stage there."""

    pipeline: PipelineSpec
    position: int
    task: TaskSpec

    @property
    def stage(self) -> StageSpec:
        return self.pipeline.stages[self.position]

    @property
    def path(self) -> str:
        return path_of(self.pipeline, self.stage, self.task)


def _keys(part: PipelineSpec | StageSpec | TaskSpec) -> tuple[str, ...]:
    """Returns the names by which a reference may call a pipeline, a stage or a task."""
    return (part.uid, part.name) if part.name else (part.uid, "None", "")


def _decisive(sweep: Sweep) -> object:
    """Returns the texts of a sweep's model that say which task is meant."""
    transfers = (*sweep.model.inputs, *sweep.model.outputs)
    for source in (each.source for each in transfers if each.source.base == "task"):
        if any(map(walks.marks_of(sweep).pattern(source.path).fullmatch, naming.OUTPUT_NAMES)):
            return walks.EACH_COPY  # Those files are named by the uid.
    return [each for t in transfers for each in (t.source, t.target) if each.base == "reference"]


class Directory:
    """Indexes all tasks of a session by the names that others may call them, and resolves references."""

    def __init__(
        self, has_ended: Callable[[str], bool] = lambda uid: False, session_uids: SessionUids | None = None
    ) -> None:
        self.aliases: dict[str, str] = {}
        """The uids that objects had before they took those of a session that is resumed."""
        self._has_ended, self._session_uids = has_ended, session_uids or SessionUids()
        self._unread: list[tuple[PipelineSpec, Sequence[int]]] = []
        self._current: dict[str, _Entry] = {}
        self._by_name: dict[tuple[str | None, str], dict[str, None]] = defaultdict(dict)

    def link(
        self, pipelines: Sequence[PipelineSpec], place: Callable[[str], str] = lambda uid: ""
    ) -> list[PipelineSpec]:
        """Learns of new pipelines, and resolves them."""
        self._unread += [(pipeline, range(len(pipeline.stages))) for pipeline in pipelines]
        adaptive = any(stage.callback for pipeline in pipelines for stage in pipeline.stages)
        return [
            self._link(p, range(len(p.stages)), place, lenient_from=1 if adaptive else None)
            for p in pipelines
        ]

    def learn(self, pipeline: PipelineSpec) -> None:
        self._unread.append((pipeline, range(len(pipeline.stages))))

    def relink(self, pipeline: PipelineSpec, positions: Sequence[int]) -> PipelineSpec:
        """Resolves some stages of a pipeline again, after a callback has changed or added them."""
        self._unread.append((pipeline, positions))
        return self._link(pipeline, positions, lambda uid: "", lenient_from=min(positions, default=0) + 1)

    def _link(
        self,
        pipeline: PipelineSpec,
        positions: Sequence[int],
        place: Callable[[str], str],
        lenient_from: int | None,
    ) -> PipelineSpec:
        stages = list(pipeline.stages)
        for position in positions:
            # A callback may yet make the task that is meant; the stage is then read again.
            lenient = lenient_from is not None and position >= lenient_from
            link = partial(self._link_in, pipeline, position, place, lenient)
            stages[position] = walks.rewritten(stages[position], link, _decisive)
        return replace(pipeline, stages=tuple(stages))

    def _link_in(
        self,
        pipeline: PipelineSpec,
        position: int,
        place: Callable[[str], str],
        lenient: bool,
        task: TaskSpec,
    ) -> TaskSpec:
        referrer = _Entry(pipeline, position, task)
        try:
            return self._link_task(referrer, lenient)
        except ValueError as error:
            raise Refused(f"{place(task.uid)}{referrer.path}: {error}") from None

    def _link_task(self, referrer: _Entry, lenient: bool) -> TaskSpec:
        task = referrer.task
        noted: list[Referred] = []
        if task.inputs or task.outputs:
            inputs = tuple(self._transfer(each, referrer, lenient, noted) for each in task.inputs)
            outputs = tuple(self._transfer(each, referrer, lenient, []) for each in task.outputs)
            task = replace(task, inputs=inputs, outputs=outputs)
        if any(naming.may_refer(word) for program in task.recipe.programs for word in program.arguments):
            programs = (
                replace(
                    program,
                    arguments=tuple(self._argument(word, referrer, noted) for word in program.arguments),
                )
                for program in task.recipe.programs
            )
            task = replace(task, recipe=replace(task.recipe, programs=tuple(programs)))
        if task.colocate:
            task = replace(task, colocate=self.aliases.get(task.colocate, task.colocate))
            named = self._best(
                list(self._entries(referrer.pipeline.uid, task.colocate))
                or list(self._entries(None, task.colocate)),
                referrer,
            )
            if named is None and task.colocate_strictly and not lenient:
                raise ValueError(
                    f"tag: no task is called '{task.colocate}'. Give the name of an earlier one."
                )
            task = replace(task, colocate=named.task.uid if named else task.colocate, colocate_strictly=False)
        return replace(task, after=(*task.after, *noted)) if noted else task

    def _transfer(
        self, transfer: Transfer, referrer: _Entry, lenient: bool, noted: list[Referred]
    ) -> Transfer:
        source, owner = self._place(transfer.source, referrer, lenient)
        target, _ = self._place(transfer.target, referrer, lenient)
        name = (
            transfer.source.path.partition("/")[2]
            if transfer.source.base == "reference"
            else transfer.source.path
        )
        if owner and owner.pipeline.uid != referrer.pipeline.uid:
            written = "$" + transfer.source.path.partition("/")[0]
            noted.append(Referred("", written, uids=(owner.task.uid,), kind="files", unfilled=written))
        otherwise = None
        if owner and name in naming.OUTPUT_NAMES:
            file = naming.output_file(replace(owner.task, uid=self._session_uids.of(owner.task.uid)), name)
            otherwise = FilePlace("shared", join(self._sandbox(owner), file))
        return replace(transfer, source=source, target=target, otherwise=otherwise)

    def _place(self, place: FilePlace, referrer: _Entry, lenient: bool) -> tuple[FilePlace, _Entry | None]:
        if place.base != "reference":
            return place, referrer if place.base == "task" else None
        reference, _, rest = place.path.partition("/")
        if found := self._find(reference, referrer):
            if found.pipeline.uid == referrer.pipeline.uid and naming.is_too_late(
                found.position, referrer.position
            ):
                raise ValueError(
                    f"${reference} is {found.path}, which runs later. Refer to an earlier stage."
                )
            return FilePlace("shared", join(self._sandbox(found), rest.lstrip("/"))), found
        if lenient:
            return place, None
        known = (
            str(naming.Reference(*e.path.split("/")))
            for e in sorted(self._current.values(), key=lambda e: e.pipeline.uid != referrer.pipeline.uid)[
                :500
            ]
            if e.task.uid != referrer.task.uid
        )
        raise ValueError(f"${reference} names no task. {suggest('$' + reference, known)}")

    def _argument(self, word: Word, referrer: _Entry, noted: list[Referred]) -> Word:
        if not naming.may_refer(word):
            return word
        first, *others = (Part(word, literal=False),) if isinstance(word, str) else word
        reference, slash, rest = first.text[1:].partition("/")
        if (found := self._find(reference, referrer)) is None:
            return word
        if found.pipeline.uid != referrer.pipeline.uid:
            written, uids = f"${reference}", (found.task.uid,)
            noted.append(Referred("", written, uids=uids, kind="path", unfilled=written, at=("arguments",)))
        return (*naming.sandbox_parts(self._sandbox(found)), Part(slash + rest, literal=False), *others)

    def _sandbox(self, entry: _Entry) -> str:
        return entry.task.sandbox or self._session_uids.of(entry.task.uid)

    def _find(self, reference: str, referrer: _Entry) -> _Entry | None:
        names = [[self.aliases.get(name, name) for name in reading] for reading in naming.readings(reference)]
        matches = [
            entry
            for pipeline, stage, task in names
            # Most references are to the task's own pipeline, whose name thousands of others may share.
            for key in ([referrer.pipeline.uid] if pipeline in _keys(referrer.pipeline) else [])
            for entry in self._entries(key, task)
            if stage in _keys(entry.stage) and entry.position < referrer.position
        ] or [
            entry
            for pipeline, stage, task in names
            for entry in self._entries(pipeline, task)
            if stage in _keys(entry.stage)
        ]
        return self._best(matches, referrer)

    def _best(self, matches: Sequence[_Entry], referrer: _Entry) -> _Entry | None:
        """Chooses among the tasks that a reference matches.

        Among equal names the latest wins, of those that are sure to have ended if there are any.
        """

        def certainty(entry: _Entry) -> int:
            if entry.pipeline.uid == referrer.pipeline.uid:
                return 3 if entry.position < referrer.position else 0
            return 2 if self._has_ended(entry.task.uid) else 1

        return max(reversed(matches), key=certainty, default=None)

    def _entries(self, pipeline_key: str | None, task_key: str) -> Iterator[_Entry]:
        """Returns the tasks with this name or uid, in the pipelines called `pipeline_key`, or in all if it is None."""
        # Read only now, since most workflows have no reference.
        for pipeline, positions in self._unread:
            for position in positions:
                for task in pipeline.stages[position].tasks:
                    self._current[task.uid] = _Entry(pipeline, position, task)
                    for key in (None, *_keys(pipeline)):
                        for name in _keys(task):
                            self._by_name[key, name][task.uid] = None
        self._unread.clear()
        entries = (self._current[uid] for uid in self._by_name.get((pipeline_key, task_key), ()))
        return (entry for entry in entries if task_key in _keys(entry.task))
