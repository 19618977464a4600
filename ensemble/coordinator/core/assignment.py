"""Decides which job gets which ready task, and takes back what one job holds while another is idle.

Each job gets what it can start now by sums, and then a backlog that follows its turnover. Its own scheduler places
them, in the session's order. A task without room may be overtaken, but then it goes to the same job. So the scheduler
has the first of each shape, as it would with all tasks: it gives them the places that come free, and drains nodes for
the very first.
"""

import heapq
from collections import defaultdict
from collections.abc import Collection
from itertools import count, islice

from ensemble.coordinator.core.assigner.colocated_jobs import ColocatedJobs
from ensemble.coordinator.core.assigner.held_tasks import HeldTasks
from ensemble.coordinator.core.assigner.job_load import HeldTask, JobLoad, Standing
from ensemble.coordinator.core.assigner.recalls import Recalls
from ensemble.coordinator.core.ready_tasks import Line, ReadyTasks, TaskClass, Ticket, class_of
from ensemble.coordinator.core.step_context import StepContext
from ensemble.journal import records
from ensemble.journal.jobs import Job
from ensemble.journal.records import Record
from ensemble.journal.task_state import TaskState
from ensemble.scheduler.waiting import unranked

_MOST_RESERVED = 8
"""Only so many of the lines that are overtaken in a job get a task there, however many shapes there are."""
_LINES_COMPARED = 32
"""Jobs are ranked by which of so many lines they suit, however many there are."""


class Assignment:
    """Keeps the ready tasks that no job holds, and records `TasksAssigned` and `TasksRecalled`.

    It is built from the state alone, which tells it what the jobs hold. The ready tasks come through `add`.
    """

    def __init__(self, context: StepContext) -> None:
        self._context = context
        self._ready = ReadyTasks()
        self._colocated = ColocatedJobs(context.state)
        self._recalls = Recalls(context, self._colocated)
        self._held = HeldTasks(context, self._colocated, self._recalls)
        self._turns = count(context.state.last_turn + 1)
        self._directed: dict[TaskState, int] = {}
        """The ready tasks that were recalled for a job, with its number."""
        self._staging_only: dict[TaskState, None] = {}
        """The ready tasks that need no place."""
        self._has_new_class = False
        """Whether a task has come that might suit a job whose room has not changed."""
        self._orders: defaultdict[int, list[Ticket]] = defaultdict(list)
        """What each job gets in this step."""

    def add(self, task: TaskState, way: float) -> None:
        """Takes a waiting task that no job holds. Of equal priorities, the one with the longer `way` goes first."""
        turn = self._held.old_turns.pop(task, 0) or next(self._turns)
        self._has_new_class |= self._ready.add(task, way, turn)
        if task.due:
            self._staging_only[task] = None
        elif job := self._recalls.take_destination(task):
            self._directed[task] = job

    def withdraw(self, task: TaskState) -> None:
        """Forgets a task that no job holds, if it was added."""
        self._ready.remove(task)
        self._recalls.forget(task)
        self._held.old_turns.pop(task, None)
        self._directed.pop(task, None)
        self._staging_only.pop(task, None)

    def note(self, record: Record, job: Job) -> None:
        """Takes note of a record that a job has reported, once that has been applied."""
        self._held.note(record, job)

    def assign(self) -> None:
        """Gives each job what it can start now or in a moment, and recalls what an idle one could start."""
        context = self._context
        self._held.refresh()
        if self._ready:
            self._hand_out()
        for job, tickets in self._orders.items():
            tickets.sort()
            uids, turns = tuple(each.task.spec.uid for each in tickets), tuple(each.turn for each in tickets)
            ways = tuple(-each.minus_way for each in tickets)
            context.record(
                records.TasksAssigned(context.now, uids, turns, ways if any(ways) else (), job=job)
            )
        self._orders.clear()
        for job, tasks in self._recalls.choose(self._held.loads.values(), self._held.changed).items():
            context.record(
                records.TasksRecalled(context.now, tuple(task.spec.uid for task in tasks), job=job)
            )
        self._held.changed.clear()
        self._has_new_class = False

    @property
    def ready_count(self) -> int:
        return len(self._ready)

    def ready_classes(self) -> dict[TaskClass, int]:
        """Returns how many ready tasks no job holds, by class. Times within a fifth of each other make one class."""
        return self._ready.classes()

    def held_by(self, job: Job) -> Collection[TaskState]:
        return load.held if (load := self._held.loads.get(job.number)) else ()

    def may_take(self, job: Job, asks: TaskClass) -> bool:
        """Returns whether the job takes work, and has the pool, the nodes and the time for such tasks."""
        return job.takes_work and self._held.load_of(job).may_take(asks, self._context.now)

    def _hand_out(self) -> None:
        now = self._context.now
        self._give_what_needs_no_choice()
        changed = self._held.loads.values() if self._has_new_class else self._held.changed
        loads = [load for load in changed if load.job.takes_work]
        if len(loads) > 1:
            loads.sort(key=self._rank)
        overtaken = [self._fill(load, 0) for load in loads]
        # Only now is it known that no job has room for those.
        for load, tickets in zip(loads, overtaken, strict=True):
            self._reserve(load, tickets + self._ahead_of_the_overdue(load))
        for load in loads:
            if self._ready and (backlog := load.turnover.backlog(now)):
                self._reserve(load, self._fill(load, backlog))

    def _give_what_needs_no_choice(self) -> None:
        """Gives recalled tasks to the jobs that wanted them, and spreads those that have only outputs to stage."""
        now, directed, self._directed = self._context.now, self._directed, {}
        for task, job in directed.items():
            load, ticket = self._held.loads.get(job), self._ready.ticket_of(task)
            if load and ticket and load.may_take(asks := class_of(task), now) and load.room(asks.shape):
                self._give(load, ticket, "expected")
        if self._staging_only and (
            loads := [load for load in self._held.loads.values() if load.job.takes_work]
        ):
            for number, task in enumerate(self._staging_only):
                if ticket := self._ready.ticket_of(task):
                    self._give(loads[number % len(loads)], ticket, "aside")
            self._staging_only.clear()

    def _rank(self, load: JobLoad) -> tuple[bool, int, float, int]:
        """Returns the job's place in the order of filling: the least versatile first, then the longest lasting."""
        lines = islice(self._ready.lines, _LINES_COMPARED)
        suited = sum(load.suits(pool, shape) for pool, shape in lines)
        return load.capacity.has_gpus, suited, -load.time_left(self._context.now), load.job.number

    def _fill(self, load: JobLoad, backlog: float) -> list[Ticket]:
        """Gives a job the ready tasks for which it has room. Returns the heads of the lines that these overtake."""
        if load.is_full and not backlog:
            return []
        time_left = load.time_left(self._context.now)
        heads = [(head, line) for line in self._ready.lines.values() if (head := line.first(time_left))]
        heapq.heapify(heads)
        without_room: list[Ticket] = []
        overtaken = 0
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
            if line.tickets.get(head.task) is not head:  # It has gone along with a task that names it.
                if following := line.first(time_left):
                    heapq.heappush(heads, (following, line))
            elif first_with_gpus and self._gives_way(head, line, first_with_gpus):
                leftovers += () if backlog else [(head, line)]
            elif not load.room(line.shape, backlog):
                without_room.append(head)
            else:
                overtaken = len(without_room)
                held = self._give(load, head, "expected")
                if not (backlog or load.timed or held.label):
                    load.timed, load.timed_since = held, self._context.now
                if following := line.first(time_left):
                    heapq.heappush(heads, (following, line))
        return without_room[: min(overtaken, _MOST_RESERVED)]

    def _ahead_of_the_overdue(self, load: JobLoad) -> list[Ticket]:
        """Returns the heads of the lines that a task which waits in the job would overtake."""
        if (last := load.last_overdue) is None:
            return []
        time_left, has_gpus = load.time_left(self._context.now), load.capacity.has_gpus
        ahead = (
            head
            for line in self._ready.lines.values()
            if (head := line.first(time_left)) and head < last and load.suits(line.pool, line.shape)
            if not (has_gpus and self._gives_way(head, line, last))
        )
        return heapq.nsmallest(_MOST_RESERVED, ahead)

    def _gives_way(self, ticket: Ticket, line: Line, with_gpus: Ticket) -> bool:
        """Returns whether a task leaves nodes with GPUs to one that needs them: it has a job without to go to."""
        if line.shape.gpus or ticket.minus_priority < with_gpus.minus_priority:
            return False
        asks, now = TaskClass(line.pool, line.shape, ticket.seconds), self._context.now
        return any(
            not load.capacity.has_gpus and load.may_take(asks, now) for load in self._held.loads.values()
        )

    def _reserve(self, load: JobLoad, tickets: list[Ticket]) -> None:
        """Gives a job the tasks that have been overtaken in it, unless it has got earlier ones of their shapes so."""
        for ticket in tickets:
            earlier = load.reserved.get(unranked(ticket.task.spec.shape))
            if self._ready.ticket_of(ticket.task) is not ticket or (
                earlier and earlier.ticket and earlier.ticket < ticket
            ):
                continue
            held = self._give(load, ticket, "expected")
            if load.held.get(held.task) is held:
                self._held.make_overdue(load, held, is_reserved=True)

    def _give(self, load: JobLoad, ticket: Ticket, standing: Standing) -> HeldTask:
        """Assigns a task to this job, or to the one that has its label, however full that is."""
        if not (label := "" if ticket.task.due else self._colocated.label_of(ticket.task)):
            return self._order(load, ticket, "", standing)
        asks, now = class_of(ticket.task), self._context.now
        own = self._held.loads.get(self._colocated.job_for(label))
        if own and own.may_take(asks, now):
            load = own
            standing = "aside" if self._colocated.is_crowded(label) else standing
        elif own and own.suits(asks.pool, asks.shape):
            self._colocated.forget_label(label)  # Its job is ending, so it begins anew in this one.
        held = self._order(load, ticket, label, standing)
        # Only a pilot that has the named task can make this one await its start.
        tasks = self._context.state.tasks
        while (named := tasks.get(ticket.task.spec.colocate)) and (its := self._ready.ticket_of(named)):
            if not load.may_take(class_of(named), now):
                break
            ticket = its
            self._order(load, ticket, self._colocated.label_of(named), standing)
        return held

    def _order(self, load: JobLoad, ticket: Ticket, label: str, standing: Standing) -> HeldTask:
        held = HeldTask(ticket.task, class_of(ticket.task), ticket, label)
        self._ready.remove(ticket.task)
        self._held.enter(load, held, standing)
        self._orders[load.job.number].append(ticket)
        return held
