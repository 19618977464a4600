"""Provides a session's state of which only the parts in use are in memory. The rest stays in the index."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from operator import attrgetter

from msgspec.structs import force_setattr, replace

from ensemble.journal import records
from ensemble.journal.on_demand import OnDemand
from ensemble.journal.records import Record
from ensemble.journal.segments import Position
from ensemble.journal.state import SessionState
from ensemble.journal.swept import StageTasks, find_copy
from ensemble.journal.task_state import PipelineState, StageState, TaskState
from ensemble.model.states import DONE, FINAL, PENDING, WAITING
from ensemble.summary import index, rows
from ensemble.summary.files import Folder, Summary, Unusable
from ensemble.summary.rows import PipelineClass, StageRow, Totals
from ensemble.summary.standing import Standing
from ensemble.summary.tally import Tally

_LEAVES_TASKS_ALONE = (
    records.CallbackDue,
    records.CallbackReturned,
    records.PipelineEnded,
    records.PipelineSuspended,
)
"""Any other record that names a pipeline gets all of its tasks loaded, unless `apply` knows better."""


class PartialState(SessionState):
    """Starts from a summary, and takes further records through the same transition function as a whole state.

    `tasks` and `pipelines` load what is asked of them. A pipeline comes with all its stages, but a stage's `tasks`
    lists only those that have been loaded, in no order; `Census.task_in` gives any of them. Whatever loads can raise
    `Unusable`. A stage with sweeps lists all its tasks, as in a whole state, and loads each when it is asked for.

    Invariants:
    - A task that is not loaded is as its row has it, except that its stage's tally has its `state`.
    - A copy without a row is as its sweep's rest. The tally has those in a block for each sweep.
    - `totals` and the tallies lag behind the loaded pipelines and tasks, until `totals.bring_up_to_date`.
    """

    def __init__(self, folder: Folder, summary: Summary | None) -> None:
        """Without a summary, it is the state before the first record."""
        super().__init__()
        self.summary, self.packs_copies = summary, False
        self.position = summary.position if summary else Position()
        """Where the records begin that it has to be given."""
        self.latest, self.pipelines_made = rows.unpack_head(summary.head, self) if summary else (0.0, 0)
        """The time of the last record, and how many pipelines there are."""
        self._stored_tasks, self.stored_pipelines = self._tasks_made, self.pipelines_made
        """From these numbers on, they are not in the index."""
        self._revised: set[str] = set()
        """The uids of the tasks that may have another path than in the index."""
        files = summary.files if summary else []
        self.task_rows = index.task_table(lambda key: folder.page(files, key))
        self.pipeline_rows = index.pipeline_table(lambda key: folder.page(files, key))
        self.loaded_pipelines: dict[int, PipelineState] = {}
        self.loaded_tasks: dict[int, TaskState] = {}
        self.stage_rows: dict[StageState, StageRow] = {}
        self._stage_at: dict[int, StageRow] = {}
        """By their `first`, the loaded stages that have tasks."""
        self._tasks = OnDemand[TaskState](self._load_task_by_uid, self._load_every_task, self.counts.total)
        self._pipelines = OnDemand[PipelineState](
            self._load_pipeline_by_uid, self._load_all, lambda: self.pipelines_made
        )
        self.tasks = self._tasks
        self.pipelines = self._pipelines
        self.is_whole = summary is None
        """Whether all has been loaded, apart from the copies of sweeps that are done or have no row."""

    @classmethod
    def sharing(cls, folder: Folder, whole: SessionState, latest: float) -> "PartialState":
        """Returns a state that has the very pipelines and tasks of a whole one, in order to store them."""
        state = cls(folder, None)
        state.latest, _ = rows.unpack_head(rows.pack_head(whole, latest, 0), state)
        for pipeline in whole.pipelines.values():
            for tasks in (stage.tasks for stage in pipeline.stages if isinstance(stage.tasks, StageTasks)):
                state._revised.update(task.spec.uid for task in tasks.in_memory.values())
            state._note_pipeline(pipeline)
        return state

    @cached_property
    def totals(self) -> Totals:
        return rows.unpack_totals(self.summary.totals) if self.summary else Totals()

    def apply(self, record: Record) -> None:
        self.latest = record.time
        if isinstance(record, (records.TaskStarted, records.TaskEnded)):
            super().apply(record)
        elif isinstance(record, records.StageOpened):
            pipeline = self.pipelines[record.pipeline]
            self._open_without_loading(pipeline.stages[pipeline.opened])
            super().apply(record)
        elif isinstance(record, records.PipelineAdded):
            super().apply(record)
            self._note_pipeline(self.pipelines[record.pipeline.uid])
        elif isinstance(record, records.StagesRevised):
            self._apply_revision(record)
        elif isinstance(record, records.WorkflowRevised):
            self._apply_new_workflow(record)
        else:
            if isinstance(record, records.TaskRevised):
                if self.summary and self.tasks[record.task.uid].state == DONE:
                    raise Unusable("a task is no longer done, and the sums cannot give it back")
                self._revised.add(record.task.uid)
            elif isinstance(record, records.TasksReleased):
                found = filter(None, (find_copy(self.sweeps, first) for first, _ in record.sweeps))
                self._load_stages({self.tasks_around(place).sweeps[0].rest.stage for place, _ in found})
            elif (uid := getattr(record, "pipeline", None)) and not isinstance(record, _LEAVES_TASKS_ALONE):
                self._load_stages(self.pipelines[uid].stages)
            super().apply(record)

    def pipeline_at(self, number: int) -> PipelineState:
        if (pipeline := self.loaded_pipelines.get(number)) is None:
            pipeline, stages = rows.unpack_pipeline(self.pipeline_rows.row(number), self._load_at)
            self.loaded_pipelines[number] = self._pipelines[pipeline.spec.uid] = pipeline
            for each in stages:
                self.stage_rows[each.stage] = each
                if each.tally:
                    self._stage_at[each.first] = each
        return pipeline

    def task_at(self, task_index: int) -> TaskState | None:
        """Returns the task with this index, or None if a revision of its stage has removed it."""
        if task := self.loaded_tasks.get(task_index):
            return task
        if (row := self.task_rows.find(task_index)) is None:
            return self._from_rest(task_index)
        pipeline, first, spec, values = rows.unpack_task(row)
        self.pipeline_at(pipeline)
        if (stage := self._stage_at.get(first)) is None:
            return None
        force_setattr(spec, "shape", self._shapes.setdefault(spec.shape, spec.shape))
        task = self.loaded_tasks[task_index] = TaskState(spec, stage.stage, task_index, *values)
        task.state = stage.tally[task_index - first].state
        stage.stage.tasks.append(task)
        # While a task moves to another pipeline, its uid belongs to the later copy.
        if (known := self._tasks.if_loaded(spec.uid)) is None or known.index < task_index:
            self._tasks[spec.uid] = task
        return task

    def _from_rest(self, task_index: int) -> TaskState:
        place = next((each for each in self.sweeps if 0 <= task_index - each.first < each.size), None)
        if place is None:
            raise Unusable(f"the index lacks task {task_index}")
        return self._make(self.tasks_around(place), task_index)

    def _make(self, tasks: StageTasks, task_index: int) -> TaskState:
        task = self.loaded_tasks[task_index] = super()._load_at(tasks, task_index - tasks.first)
        return task

    def _load_at(self, tasks: StageTasks, position: int) -> TaskState:
        task_index = tasks.first + position
        if self.task_rows.find(task_index) is None and tasks.sweep_at(position):
            return self._make(tasks, task_index)
        if (task := self.task_at(task_index)) is None:
            raise Unusable(f"the index lacks task {task_index}")
        return task

    def task_in(self, stage: StageState, position: int) -> TaskState:
        if stage.sweeps:
            return stage.tasks[position]
        if (task := self.task_at(self.stage_rows[stage].first + position)) is None:
            raise Unusable(f"the index lacks a task of {stage.path}")
        return task

    def to_store(self, stage: StageState) -> Iterator[TaskState]:
        """Yields the stage's tasks that are in memory, and the packed copies of a state that it is `sharing`."""
        yield from stage.in_memory
        if isinstance(tasks := stage.tasks, StageTasks):
            yield from map(tasks.peek, tasks.packed_positions(range(len(tasks))))

    def may_be_unlisted(self, task: TaskState) -> bool:
        """Returns whether the index may not know the task by its present names."""
        if task.spec.uid in self._revised:
            return True
        tasks = task.stage.tasks  # A copy is found by its sweep.
        is_copy = isinstance(tasks, StageTasks) and tasks.sweep_at(task.index - tasks.first)
        return task.index >= self._stored_tasks and not is_copy

    def load_where(
        self, in_class: Callable[[PipelineClass], bool], is_wanted: Callable[[Standing], bool]
    ) -> None:
        """Loads the stored tasks of the wanted standings, from the loaded pipelines and those of some classes."""
        classes = self.totals.classes
        for number in classes.where(in_class):
            self.pipeline_at(number)
        for _, first, tally in self.stage_rows.values():
            for position in tally.where(is_wanted, blocks=False):
                self.task_at(first + position)

    def in_memory(self) -> Iterable[TaskState]:
        self._load_all()
        return self._tasks.loaded()

    def _unfinished_in_memory(self) -> list[TaskState]:
        self.load_where(attrgetter("has_unfinished"), lambda standing: standing.state not in FINAL)
        return [task for _, task in sorted(self.loaded_tasks.items()) if task.state not in FINAL]

    def _listed_at(self, path: str) -> Iterator[TaskState]:
        loaded = self.loaded_tasks.values()
        unlisted = (task.index for task in loaded if task.path == path)
        for task_index in sorted({*unlisted, *self.task_rows.numbers_named(path)}):
            if task := self.task_at(task_index):
                yield task

    def _open_without_loading(self, stage: StageState) -> None:
        """Does for the tasks of a stage that are not loaded what `StageOpened` does for the others.

        This is the one transition that is made in two places, or a stage of a million would have to be loaded.
        """
        _, first, tally = self.stage_rows[stage]
        if not tally:
            return
        pending = sum(size for standing, size in tally.counted(blocks=False) if standing.awaits_stage)
        positions = (task.index - first for task in stage.in_memory)
        pending -= sum(tally[each].awaits_stage for each in positions if not tally.is_in_block(each))
        self.counts[PENDING] -= pending
        self.counts[WAITING] += pending
        tally.change_all(lambda each: replace(each, state=WAITING) if each.awaits_stage else each)

    def _apply_revision(self, record: records.StagesRevised) -> None:
        pipeline = self.pipelines[record.pipeline]
        kept = {stage for stage in record.stages if isinstance(stage, str)}
        dropped = [stage for stage in pipeline.stages[pipeline.begun :] if stage.spec.uid not in kept]
        self._load_stages(dropped)
        for stage in dropped:
            deque(stage.tasks, maxlen=0)
        super().apply(record)
        for stage in dropped:
            first = self.stage_rows.pop(stage).first
            for task in stage.tasks:
                del self.loaded_tasks[task.index]
            if stage.tasks:
                del self._stage_at[first]
        self._note_stages(pipeline)

    def _apply_new_workflow(self, record: records.WorkflowRevised) -> None:
        if self.summary:
            raise Unusable("all tasks have new indexes")
        super().apply(record)
        self.loaded_pipelines, self.loaded_tasks, self.stage_rows, self._stage_at = {}, {}, {}, {}
        self.pipelines_made = 0
        for pipeline in self.pipelines.values():
            self._note_pipeline(pipeline)

    def _note_pipeline(self, pipeline: PipelineState) -> None:
        self.loaded_pipelines[self.pipelines_made] = pipeline
        self.pipelines_made += 1
        self._note_stages(pipeline)

    def _note_stages(self, pipeline: PipelineState) -> None:
        """Takes in the stages that are new. They have all their tasks, and an empty tally."""
        for stage in pipeline.stages:
            if stage not in self.stage_rows:
                tasks = stage.tasks
                first = tasks.first if isinstance(tasks, StageTasks) else tasks[0].index if tasks else 0
                row = self.stage_rows[stage] = StageRow(stage, first, Tally())
                if stage.tasks:
                    self._stage_at[first] = row
                    self.loaded_tasks.update((task.index, task) for task in stage.in_memory)

    def _load_task_by_uid(self, uid: str) -> None:
        if (seen := self.task_rows.seen.get(uid)) is not None and self.task_at(seen):
            return
        self._load_copy(uid)
        for task_index in () if self._tasks.if_loaded(uid) else self.task_rows.numbers_named(uid):
            self.task_at(task_index)

    def _load_pipeline_by_uid(self, uid: str) -> None:
        seen = self.pipeline_rows.seen.get(uid)
        for number in self.pipeline_rows.numbers_named(uid) if seen is None else (seen,):
            self.pipeline_at(number)

    def _load_stages(self, stages: Iterable[StageState]) -> None:
        for stage in stages:
            tasks, tally = stage.tasks, self.stage_rows[stage].tally
            if isinstance(tasks, StageTasks):
                deque(tasks.parts(), maxlen=0)
                for position in tally.where(_is_undone, blocks=False):
                    tasks.at(position)
                continue
            if len(tasks) < len(tally):
                for position in range(len(tally)):
                    self.task_in(stage, position)
            tasks.sort(key=attrgetter("index"))

    def _load_all(self) -> None:
        if self.is_whole:
            return
        pipelines = [self.pipeline_at(number) for number in range(self.pipelines_made)]
        self._load_stages(self.stage_rows)
        self._pipelines.set_loaded({pipeline.spec.uid: pipeline for pipeline in pipelines})
        self._tasks.set_loaded({task.spec.uid: task for _, task in sorted(self.loaded_tasks.items())})
        self.is_whole = True

    def _load_every_task(self) -> None:
        self._load_all()
        self._load_all_copies()


def _is_undone(standing: Standing) -> bool:
    return standing.state != DONE
