"""Decides which job gets which ready task, and takes back what one job holds while another is idle.

Each job gets what it can start now by sums, and then a backlog that follows its turnover. Its own scheduler places
them. A task without room may be overtaken, but then it goes to the same job, ahead of its overtakers. There it is the
first in line, for which the scheduler drains nodes.
"""

import heapq
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from functools import partial
from itertools import count, islice

from ensemble.coordinator.core.colocated_jobs import ColocatedJobs
from ensemble.coordinator.core.job_load import HeldTask, JobLoad, Standing
from ensemble.coordinator.core.ready_tasks import Line, ReadyTasks, TaskClass, Ticket, class_of
from ensemble.coordinator.core.recalls import Recalls
from ensemble.coordinator.core.step_context import StepContext
from ensemble.journal import records
from ensemble.journal.jobs import Job
from ensemble.journal.records import Record
from ensemble.journal.task_state import TaskState
from ensemble.model.states import RUNNING
from ensemble.readiness import timing

_LINES_COMPARED = 32
"""Jobs are ranked by which of so many lines they suit, however many there are."""


class Assignment:
    """Keeps the ready tasks that no job holds, and records `TasksAssigned` and `TasksRecalled`.

    It is built from the state alone, which tells it what the jobs hold. The ready tasks come through `add`.
    """

    def __init__(self, context: StepContext) -> None:
        self._context = context
        self._ready = ReadyTasks()
        self._loads: dict[int, JobLoad] = {}
        """By the job's number."""
        self._jobs_seen = 0
        self._colocated = ColocatedJobs(context.state)
        self._recalls = Recalls(context, self._colocated)
        self._turns = count(1)
        self._old_turns: dict[TaskState, int] = {}
        """Those of returned tasks, which do not lose their age."""
        self._directed: dict[TaskState, int] = {}
        """The ready tasks that were recalled for a job, with its number."""
        self._staging_only: dict[TaskState, None] = {}
        """The ready tasks that need no place."""
        self._changed: set[JobLoad] = set()
        """The jobs that may have room for a ready task."""
        self._has_new_class = False
        self._orders: defaultdict[int, list[Ticket]] = defaultdict(list)
        """What each job gets in this step."""
        for task in context.state.tasks.values():
            if task.holder:
                self._take_over(task)
            elif task.spec.colocate and task.job and context.state.jobs[task.job - 1].takes_work:
                self._colocated.add(self._colocated.label_of(task), task.job)

    def add(self, task: TaskState, way: float) -> None:
        """Takes a waiting task that no job holds. Of equal priorities, the one with the longer `way` goes first."""
        turn = self._old_turns.pop(task, 0) or next(self._turns)
        self._has_new_class |= self._ready.add(task, way, turn)
        if task.due:
            self._staging_only[task] = None
        elif job := self._recalls.take_destination(task):
            self._directed[task] = job

    def withdraw(self, task: TaskState) -> None:
        """Forgets a task that no job holds, if it was added."""
        self._ready.remove(task)
        self._recalls.forget(task)
        self._old_turns.pop(task, None)
        self._directed.pop(task, None)
        self._staging_only.pop(task, None)

    def note(self, record: Record, job: Job) -> None:
        """Takes note of a record that a job has reported, once that has been applied."""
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

    def assign(self) -> None:
        """Gives each job what it can start now or in a moment, and recalls what an idle one could start."""
        context = self._context
        self._refresh()
        if self._ready:
            self._hand_out()
        for job, tickets in self._orders.items():
            uids = tuple(ticket.task.spec.uid for ticket in sorted(tickets))
            context.record(records.TasksAssigned(context.now, uids, job=job))
        self._orders.clear()
        for job, tasks in self._recalls.choose(self._loads.values(), self._changed).items():
            context.record(
                records.TasksRecalled(context.now, tuple(task.spec.uid for task in tasks), job=job)
            )
        self._changed.clear()
        self._has_new_class = False

    # What follows only reads.

    @property
    def ready_count(self) -> int:
        return len(self._ready)

    def ready_classes(self) -> dict[TaskClass, int]:
        """Returns how many ready tasks no job holds, by class. Times within a fifth of each other make one class."""
        return self._ready.classes()

    def held_by(self, job: Job) -> Collection[TaskState]:
        return load.held if (load := self._loads.get(job.number)) else ()

    def running_in(self, job: Job) -> Counter[TaskClass]:
        """Returns the tasks that have a place in the job, by class. This goes through all that it holds."""
        return Counter(held.asks for held in self._held_tasks(job) if held.standing == "running")

    def waiting_in(self, job: Job) -> Counter[TaskClass]:
        """Returns the tasks that the job holds and that have yet to get a place, as `running_in` does."""
        return Counter(
            held.asks for held in self._held_tasks(job) if held.standing != "running" and not held.task.due
        )

    def may_take(self, job: Job, asks: TaskClass) -> bool:
        """Returns whether the job takes work, and has the pool, the nodes and the time for such tasks."""
        return job.takes_work and self._current_load(job).may_take(asks, self._context.now)

    def room(self, job: Job, asks: TaskClass) -> int:
        """Returns how many more such tasks the job could start now, by sums."""
        return self._load(job).room(asks.shape) if self.may_take(job, asks) else 0

    def time_left(self, job: Job) -> float:
        """Returns the seconds to the deadline of a job whose pilot has started; infinity if it has none."""
        return self._load(job).time_left(self._context.now)

    def _held_tasks(self, job: Job) -> Iterable[HeldTask]:
        return load.held.values() if (load := self._loads.get(job.number)) else ()

    def _load(self, job: Job) -> JobLoad:
        if (load := self._loads.get(job.number)) is None:
            load = self._loads[job.number] = JobLoad(job)
            self._changed.add(load)
        return load

    def _current_load(self, job: Job) -> JobLoad:
        if (load := self._load(job)).refresh(self._context.now):
            self._changed.add(load)
        return load

    def _take_over(self, task: TaskState) -> None:
        """Enters a task that an earlier coordinator has assigned."""
        load = self._load(self._context.state.jobs[task.holder - 1])
        standing: Standing = "aside" if task.due else "running" if task.state == RUNNING else "expected"
        self._enter(load, HeldTask(task, class_of(task), label=self._colocated.label_of(task)), standing)

    def _enter(self, load: JobLoad, held: HeldTask, standing: Standing) -> None:
        load.held[held.task], held.since = held, self._context.now
        load.move(held, standing)
        if held.label:
            self._colocated.add(held.label, load.job.number)

    def _end_wait(self, load: JobLoad, held: HeldTask) -> None:
        if held.standing != "expected":
            self._recalls.retract(load, held)
            self._changed.add(load)
        if load.reserved is held:
            load.reserved = None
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
        self._changed.add(load)

    def _on_staged(self, load: JobLoad, held: HeldTask) -> None:
        """Starts a task's wait anew, since only now can it ask for a place."""
        if held is not load.reserved and held.standing != "aside":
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
            self._old_turns[held.task] = held.ticket.turn
        if held.label:
            self._colocated.remove(held.label, load.job.number)

    def _refresh(self) -> None:
        """Catches up with the jobs that have come, changed or gone, and with the tasks that have become overdue."""
        now, jobs = self._context.now, self._context.state.jobs
        for job in jobs[self._jobs_seen :]:
            if job.ended is None:
                self._load(job)
        self._jobs_seen = len(jobs)
        for load in list(self._loads.values()):
            if load.job.ended is not None and not load.held:
                del self._loads[load.job.number]
                self._colocated.forget_job(load.job.number)
                self._has_new_class = True  # Jobs with GPUs may have left tasks to it.
                continue
            if load.refresh(now):
                self._changed.add(load)
            while held := load.newly_overdue(now):
                self._on_overdue(load, held)
                self._changed.add(load)

    def _on_overdue(self, load: JobLoad, held: HeldTask, is_reserved: bool = False) -> None:
        if held.task.spec.colocate and self._colocated.is_tied(held.task, held.label):
            load.move(held, "aside")
            self._colocated.set_crowded(held.label, True)
        else:
            load.move(held, "overdue")
            load.reserved = held if is_reserved else load.reserved
            if is_reserved or not held.task.inputs_due:
                self._recalls.offer(load, held, may_find_room=not is_reserved)

    def _hand_out(self) -> None:
        now = self._context.now
        self._give_what_needs_no_choice()
        changed = self._loads.values() if self._has_new_class else self._changed
        loads = [load for load in changed if load.job.takes_work]
        if len(loads) > 1:
            loads.sort(key=self._rank)
        overtaken = [self._fill(load, 0) for load in loads]
        # Only now is it known that no job has room for those.
        for load, ticket in zip(loads, overtaken, strict=True):
            self._reserve(load, ticket)
        for load in loads:
            if self._ready and (backlog := load.turnover.backlog(now)):
                self._reserve(load, self._fill(load, backlog))

    def _give_what_needs_no_choice(self) -> None:
        """Gives recalled tasks to the jobs that wanted them, and spreads those that have only outputs to stage."""
        directed, self._directed = self._directed, {}
        for task, job in directed.items():
            load, ticket = self._loads.get(job), self._ready.ticket_of(task)
            if load and ticket and self.room(load.job, class_of(task)):
                self._give(load, ticket, "expected")
        if self._staging_only and (loads := [load for load in self._loads.values() if load.job.takes_work]):
            for number, task in enumerate(self._staging_only):
                if ticket := self._ready.ticket_of(task):
                    self._give(loads[number % len(loads)], ticket, "aside")
            self._staging_only.clear()

    def _rank(self, load: JobLoad) -> tuple[bool, int, float, int]:
        """Returns the job's place in the order of filling: the least versatile first, then the longest lasting."""
        lines = islice(self._ready.lines, _LINES_COMPARED)
        suited = sum(load.suits(pool, shape) for pool, shape in lines)
        return load.capacity.has_gpus, suited, -load.time_left(self._context.now), load.job.number

    def _fill(self, load: JobLoad, backlog: float) -> Ticket | None:
        """Gives a job the ready tasks for which it has room. Returns the first that these have overtaken, if any."""
        if load.is_full and not backlog:
            return None
        time_left = load.time_left(self._context.now)
        heads = [(head, line) for line in self._ready.lines.values() if (head := line.first(time_left))]
        heapq.heapify(heads)
        without_room = overtaken = None
        with_gpus = (head for head, line in heads if line.shape.gpus and load.suits(line.pool, line.shape))
        first_with_gpus = min(with_gpus, default=None) if load.capacity.has_gpus else None
        # Tasks that another job could run get only the cores that those with GPUs leave, and are no backlog.
        leftovers: list[tuple[Ticket, Line]] = []
        while (heads or leftovers) and (backlog or not load.is_full):
            if not heads:
                heads, leftovers, first_with_gpus = leftovers, [], None
            head, line = heapq.heappop(heads)
            if not load.suits(line.pool, line.shape):
                continue
            if first_with_gpus and self._gives_way(head, line, first_with_gpus):
                leftovers += () if backlog else [(head, line)]
            elif not load.room(line.shape, backlog):
                without_room = without_room or head
            else:
                overtaken = without_room
                held = self._give(load, head, "expected")
                if not (backlog or load.timed or held.label):
                    load.timed, load.timed_since = held, self._context.now
                if following := line.first(time_left):
                    heapq.heappush(heads, (following, line))
        return overtaken

    def _gives_way(self, ticket: Ticket, line: Line, with_gpus: Ticket) -> bool:
        """Returns whether a task leaves nodes with GPUs to one that needs them: it has a job without to go to."""
        if line.shape.gpus or ticket.minus_priority < with_gpus.minus_priority:
            return False
        asks, now = TaskClass(line.pool, line.shape, ticket.seconds), self._context.now
        return any(not load.capacity.has_gpus and load.may_take(asks, now) for load in self._loads.values())

    def _reserve(self, load: JobLoad, ticket: Ticket | None) -> None:
        """Gives a job a task that has been overtaken in it, unless it is making room for an earlier one."""
        if ticket is None or self._ready.ticket_of(ticket.task) is not ticket:
            return
        if load.reserved and load.reserved.ticket and load.reserved.ticket < ticket:
            return
        held = self._give(load, ticket, "expected")
        if load.held.get(held.task) is held:
            self._on_overdue(load, held, is_reserved=True)

    def _give(self, load: JobLoad, ticket: Ticket, standing: Standing) -> HeldTask:
        """Assigns a task to this job, or to the one that has its label, however full that is."""
        task = ticket.task
        held = HeldTask(task, class_of(task), ticket, "" if task.due else self._colocated.label_of(task))
        if held.label:
            own = self._loads.get(self._colocated.job_for(held.label))
            if own and own.may_take(held.asks, self._context.now):
                load = own
                standing = "aside" if self._colocated.is_crowded(held.label) else standing
        self._ready.remove(task)
        self._enter(load, held, standing)
        self._orders[load.job.number].append(ticket)
        return held
