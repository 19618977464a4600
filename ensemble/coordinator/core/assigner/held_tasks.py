"""Follows the jobs' reports, to know what each holds and which of its tasks should have started by now."""

from functools import partial

from ensemble.coordinator.core.assigner.colocated_jobs import ColocatedJobs
from ensemble.coordinator.core.assigner.job_load import HeldTask, JobLoad, Standing
from ensemble.coordinator.core.assigner.recalls import Recalls
from ensemble.coordinator.core.ready_tasks import class_of
from ensemble.coordinator.core.step_context import StepContext
from ensemble.journal import records
from ensemble.journal.jobs import Job
from ensemble.journal.records import Record
from ensemble.journal.task_state import TaskState
from ensemble.model.states import RUNNING
from ensemble.readiness import timing


class HeldTasks:
    """Keeps a `JobLoad` for each live job. It is built from the state alone."""

    def __init__(self, context: StepContext, colocated: ColocatedJobs, recalls: Recalls) -> None:
        self._context, self._colocated, self._recalls = context, colocated, recalls
        self.loads: dict[int, JobLoad] = {}
        """By the job's number."""
        self.changed: set[JobLoad] = set()
        """The jobs that may have more room, until the caller clears this."""
        self.old_turns: dict[TaskState, int] = {}
        """Those of the tasks that have been returned, until the caller takes them."""
        self._jobs_seen = 0
        for task in context.state.tasks.values():
            if task.holder:
                self._take_over(task)
            elif task.spec.colocate and task.job and context.state.jobs[task.job - 1].takes_work:
                colocated.add(colocated.label_of(task), task.job)

    def note(self, record: Record, job: Job) -> None:
        load, tasks = self._load(job), self._context.state.tasks
        if isinstance(record, records.TaskStarted):
            self._on_started(load, load.held[tasks[record.uid]], record.time)
        elif isinstance(record, records.TaskEnded):
            held = load.held.pop(tasks[record.uid])
            self._free_place(load, held, record.time)
            self._recalls.forget(held.task)
        elif isinstance(record, records.OutputsDue):
            self._free_place(load, load.held[tasks[record.uid]], record.time)
        elif isinstance(record, records.InputsStaged):
            self._on_staged(load, load.held[tasks[record.uid]])
        elif isinstance(record, records.TaskRetried):
            self._on_retried(load, load.held[tasks[record.uid]], record.time)
        elif isinstance(record, records.TasksReturned):
            for uid in record.uids:
                self._on_returned(load, load.held.pop(tasks[uid]), record.unfit)

    def refresh(self) -> None:
        """Catches up with the jobs that have come, changed or gone, and with the tasks that have become overdue."""
        now, jobs = self._context.now, self._context.state.jobs
        for job in jobs[self._jobs_seen :]:
            if job.ended is None:
                self._load(job)
        self._jobs_seen = len(jobs)
        for load in list(self.loads.values()):
            if load.job.ended is not None and not load.held:
                del self.loads[load.job.number]
                self._colocated.forget_job(load.job.number)
                continue
            if load.refresh(now):
                self.changed.add(load)
            while held := load.newly_overdue(now):
                self.make_overdue(load, held)
                self.changed.add(load)

    def load_of(self, job: Job) -> JobLoad:
        """Returns the job's load, also if its nodes have changed since `refresh`."""
        if (load := self._load(job)).refresh(self._context.now):
            self.changed.add(load)
        return load

    def enter(self, load: JobLoad, held: HeldTask, standing: Standing) -> None:
        load.held[held.task], held.since = held, self._context.now
        load.move(held, standing)
        if held.label:
            self._colocated.add(held.label, load.job.number)

    def make_overdue(self, load: JobLoad, held: HeldTask, is_reserved: bool = False) -> None:
        """Stops expecting a task to start in a moment. It is reserved if the job has got it without room."""
        if held.task.spec.colocate and self._colocated.is_tied(held.task, held.label):
            load.move(held, "aside")
            self._colocated.set_crowded(held.label, True)
        else:
            load.move(held, "overdue")
            if is_reserved:
                load.reserved[held.asks.shape] = held
            elif held.ticket:
                load.last_overdue = max(held.ticket, load.last_overdue or held.ticket)
            if is_reserved or not held.task.inputs_due:
                self._recalls.offer(load, held, may_find_room=not is_reserved)

    def _load(self, job: Job) -> JobLoad:
        if (load := self.loads.get(job.number)) is None:
            load = self.loads[job.number] = JobLoad(job)
            self.changed.add(load)
        return load

    def _take_over(self, task: TaskState) -> None:
        """Enters a task that an earlier coordinator has assigned."""
        load = self._load(self._context.state.jobs[task.holder - 1])
        standing: Standing = "aside" if task.due else "running" if task.state == RUNNING else "expected"
        self.enter(load, HeldTask(task, class_of(task), label=self._colocated.label_of(task)), standing)

    def _end_wait(self, load: JobLoad, held: HeldTask) -> None:
        if held.standing != "expected":
            self._recalls.retract(load, held)
            self.changed.add(load)
        if load.reserved.get(held.asks.shape) is held:
            del load.reserved[held.asks.shape]
        if load.timed is held:
            load.timed = None

    def _on_started(self, load: JobLoad, held: HeldTask, started: float) -> None:
        # A task that starts just as another ends has waited for its place, and not only for the messages.
        if load.timed is held and started != load.last_end:
            load.turnover.note_trip(self._context.now - load.timed_since)
        self._end_wait(load, held)
        load.move(held, "running")
        if held.label:
            self._colocated.set_crowded(held.label, False)

    def _free_place(self, load: JobLoad, held: HeldTask, ended: float | None) -> None:
        """Sets a task aside. If it has run to its end, `ended` is the time of that by the job's clock."""
        if held.standing != "running":
            self._end_wait(load, held)
        elif ended is not None and (at_once := load.capacity.demand(held.asks.shape).at_once):
            load.turnover.note_end(self._context.now, 1 / at_once, ended - (held.task.started or 0))
            load.last_end = ended
        load.move(held, "aside")
        self.changed.add(load)

    def _on_staged(self, load: JobLoad, held: HeldTask) -> None:
        """Starts a task's wait anew, since only now can it ask for a place."""
        if held is not load.reserved.get(held.asks.shape) and held.standing != "aside":
            self._recalls.retract(load, held)
            held.since = self._context.now
            load.move(held, "expected")

    def _on_retried(self, load: JobLoad, held: HeldTask, ended: float) -> None:
        self._free_place(load, held, ended)
        held.asks, held.since = class_of(held.task), self._context.now
        if pause := timing.pause(held.task):
            self._context.at(held.since + pause, partial(self._end_pause, load, held, held.task.attempts))
        else:
            load.move(held, "expected")

    def _end_pause(self, load: JobLoad, held: HeldTask, attempts: int) -> None:
        if load.held.get(held.task) is held and held.task.attempts == attempts:
            held.since = self._context.now
            load.move(held, "expected")

    def _on_returned(self, load: JobLoad, held: HeldTask, is_unfit: bool) -> None:
        self._free_place(load, held, None)
        if is_unfit:
            load.unfit.add(class_of(held.task).shape)
        if held.ticket:
            self.old_turns[held.task] = held.ticket.turn
        if held.label:
            self._colocated.remove(held.label, load.job.number)
