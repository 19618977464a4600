"""Makes the pilot's decisions: events go in, and actions come out. It does no I/O and reads no clock."""

from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from itertools import groupby
from typing import cast

from msgspec.structs import replace

from ensemble.coordinator.core import policy
from ensemble.coordinator.core.answering import AnsweringCore
from ensemble.coordinator.core.edits import Edits
from ensemble.coordinator.core.flow import Flow
from ensemble.coordinator.core.idling import Idling
from ensemble.coordinator.core.policy import Policy
from ensemble.coordinator.core.step_context import StepContext
from ensemble.journal import records
from ensemble.journal.state import SessionState
from ensemble.journal.swept import SweepState
from ensemble.journal.task_state import TaskState
from ensemble.model.attempt import AttemptEnd
from ensemble.model.cause import Cause, node_lost
from ensemble.model.shape import Shape
from ensemble.model.states import CANCELED, DONE, FAILED, RUNNING, WAITING, State
from ensemble.model.task import Transfer
from ensemble.pilot.core import events, preemption, retries
from ensemble.pilot.core.events import Action, Event, StageFiles, StartTask, StopTask
from ensemble.pilot.core.feeds import Feeds
from ensemble.pilot.core.health import Health
from ensemble.pilot.core.moves import Moves
from ensemble.pilot.core.prefetch import Prefetch
from ensemble.pilot.core.task_timers import TaskTimers
from ensemble.pilot.core.walltime import Walltime
from ensemble.readiness import timing
from ensemble.readiness.colocation import Colocation, as_submitted
from ensemble.readiness.hindrances import hindrance_of
from ensemble.scheduler.queue import Scheduler
from ensemble.session import messages, work_requests
from launch_methods.layout import Layout


class PilotCore(AnsweringCore):
    """Decides when each task is staged, started, stopped and retried, and when the job ends.

    The caller gives `step` the time and what has happened, and carries out the actions that it returns.

    Invariants:
    - The core changes `state` only by applying records, and returns each of them as an action, in that order.
    - A `StartTask` follows its `TaskStarted` record in the same step. A prefetched task gets only the record,
      when its worker reports that it has taken another's place.
    - Between steps a task is in at most one of `_queued`, `_running`, `_staging`, `_pausing` and
      `_walltime.deferred`. A prefetched task is in `_queued`.
    - A task gets no second `StopTask` until the first has been answered, so the first cause counts, unless a
      user cancels the task.
    - A request is answered in the step that applies it, and each sender's in their order.
    - `_ending` is never unset. Once it is set, no `StartTask` or `PrefetchTask` is issued. Nor is one while
      an edit waits, or its moves are due.
    - The job's end is recorded only when no task is running, being staged or prefetched. After that, `step`
      returns nothing.
    """

    def __init__(self, state: SessionState, rules: Policy) -> None:
        self.state, self._policy = state, rules
        self._context = StepContext(state)
        self._flow = Flow(self._context, rules.on_failure)
        self._colocation = Colocation(state)
        self._edits, self._moves = Edits(self._context), Moves(self._context)
        self._joining: messages.Join | None = None
        self._scheduler: Scheduler | None = None
        self._admissible: deque[TaskState | SweepState] = deque()
        """Tasks for `_admit` to look at. It skips those that no longer wait."""
        self._queued: dict[int, TaskState] = {}
        """By index, the tasks that have been submitted to the scheduler and have not started."""
        self._feeds = Feeds(state)
        self._turn_of: Callable[[TaskState], int] = self._feeds.turn_of
        """Gives a task's age in the line, or 0 if it is as old as its admission."""
        self._running: dict[str, TaskState] = {}
        self._placed_as: dict[TaskState, int] = {}
        """The index by which the scheduler knows a running task, if an edit has given it another since."""
        self._health = Health(self._context, self._running.values(), self._requeue_all)
        self._prefetch = Prefetch()
        self._staging: dict[str, TaskState] = {}
        self._pausing: set[TaskState] = set()
        """The tasks between a failed attempt and the time for the next."""
        self._walltime = Walltime(self._context, rules.deadline_can_move)
        self._services: dict[TaskState, Layout] = {}
        """Each service has its place for as long as the job lasts."""
        self._stopping: dict[str, Cause | None] = {}
        """Why a task was told to stop; None if the session is ending. How it then exits says nothing."""
        self._timers = TaskTimers(self._context, self._stop)
        self._idling = Idling(self._context, rules, partial(self._stop_all, None))
        self._ending = False
        self._stop_cause: Cause | None = None
        self._preempted: Cause | None = None
        """Is set for the grace time of a preemption, in which tasks go on and none starts."""
        self._lost_nodes: set[str] = set()
        self._may_prefetch, self._own_node = False, ""

    @property
    def next_timer(self) -> float | None:
        """Returns the time at which `step` has to be called, even if nothing has happened."""
        return self._context.next_timer

    @property
    def has_ended(self) -> bool:
        """Returns whether the job's end has been recorded."""
        return self.state.jobs[-1].ended is not None

    def step(self, now: float, batch: Iterable[Event]) -> list[Action]:
        """Takes in the events, fires the timers that are due, starts what fits, and returns what is to be done."""
        context = self._context
        context.now, context.actions = now, []
        if self.has_ended:
            return []
        for kind, alike in groupby(batch, type):
            if kind is events.TaskExited:
                self._on_exits(cast("Iterable[events.TaskExited]", alike))
            else:
                for event in alike:
                    self._handle(event)
        context.fire_timers()
        self._before_starts()
        if self._preempted:
            self._end_if_saved(self._preempted)
        elif self._scheduler and not (self._edits.is_waiting or self._moves.due or self._joining):
            while not self._ending and self._start_what_fits(self._scheduler):
                pass
            if self._may_prefetch and not self._ending:
                context.actions += self._prefetch.fill_queues(
                    self._scheduler, self._queued, self._health.avoided
                )
            self._end_if_nothing_to_do()
        if self._ending and not (self._running or self._staging or self._prefetch.tasks):
            self._close()
        elif self._joining and not (
            self._ending or self._preempted or self._edits.is_waiting or self._moves.due
        ):
            self._hand_over(self._joining)
        return context.actions

    def _close(self) -> None:
        for record in policy.closing_records(self.state, self._context.now, self._stop_cause, self._policy):
            self._context.record(record)

    def _hand_over(self, join: messages.Join) -> None:
        """Gives the session pools, and keeps only the tasks that are under way. The coordinator answers the request."""
        if self._prefetch.tasks:  # Each starts or comes back in a moment.
            return
        context, number = self._context, self.state.jobs[-1].number
        if self._queued:
            self._requeue_all()
        self._admissible.clear()
        self._feeds.clear()
        self._walltime.deferred.clear()
        held = (
            *self._running,
            *self._staging,
            *(task.spec.uid for task in self._pausing if task.state == WAITING),
        )
        context.record(records.PoolsDefined(context.now, join.pools))
        context.record(records.TasksAssigned(context.now, held, job=number))
        context.record(records.JobHeard(context.now, "", 0, 0, context.now, job=number))
        self._joining = None
        context.actions.append(events.HandOver())

    def _handle(self, event: Event) -> None:
        match event:
            case events.TaskReturned():
                self._take_back(event.uid)
            case events.Staged():
                self._on_staged(event)
            case events.MovedAside():
                self._moves.on_moved_aside(event.replaced)
            case events.TaskActive():
                self._timers.on_active(event.uid)
            case events.TaskBegan():
                self._timers.on_began(event.uid)
            case events.StoodStill():
                self._timers.leave_out(event.seconds)
                self._idling.leave_out(event.seconds)
            case events.Suspended():
                self._context.record(records.JobSuspended(event.time))
            case events.Continued():
                self._context.record(records.JobContinued(event.time))
            case events.DeadlineMoved():
                self._admissible += self._walltime.move(event.deadline, self._running.values())
            case events.DeadlineRead():
                self._walltime.on_read()
            case events.Preempted() if not self._ending:
                self._preempted = event.cause
                self._context.notice("preempted", preemption.announcement(self._context))
                self._takes_no_more(event.cause)
            case events.NodesJoined():
                self._on_nodes_joined(event)
            case events.NodeLost():
                self._on_node_lost(event.node)
            case events.StopRequested():
                self._stop_all(preemption.job_cause(self._preempted, event.cause))
            case events.Noticed():
                self._context.notice(event.topic, event.message)
            case messages.Request():
                self._on_request(event)
            case events.ClientGone():
                self._on_client_gone()

    def _on_nodes_joined(self, event: events.NodesJoined) -> None:
        self._scheduler = scheduler = Scheduler(event.nodes, event.rules)
        self._may_prefetch, self._own_node = not event.rules.launch_all, event.own_node
        # Thousands of nodes usually share one topology object, which is slow to hash.
        alike: dict[int, list[int]] = {}
        topologies = list(event.nodes.values())
        for position, topology in enumerate(topologies):
            alike.setdefault(id(topology), []).append(position)
        hardware = tuple((topologies[positions[0]], tuple(positions)) for positions in alike.values())
        self._feeds.set_nodes((topology, len(positions)) for topology, positions in hardware)
        self._context.record(records.NodesReady(self._context.now, tuple(event.nodes), hardware, event.rules))
        for pipeline in self.state.pipelines.values():
            if pipeline.spec.services and not self._ending:
                self._context.record(records.StageOpened(self._context.now, pipeline.spec.uid))
                for task in pipeline.stages[0].tasks:
                    if task.state == WAITING and (layout := scheduler.occupy(task.spec.shape)):
                        self._services[task] = layout
                        self._admissible.append(task)
                    elif task.state == WAITING:
                        self._does_not_fit(task)

    def _on_exits(self, exits: Iterable[events.TaskExited]) -> None:
        """Does as `_on_task_exited` for each, with fewer steps for a success on which nothing else depends."""
        if self._scheduler is None:
            return
        context, running, release = self._context, self._running, self._scheduler.release
        now, actions, apply = context.now, context.actions, self.state.apply
        flow, settle, succeeded = self._flow, self._feeds.settle, self._health.succeeded
        is_calm = self._has_only_plain_ends()
        for event in exits:
            uid, end = event.uid, event.end
            task = running.get(uid) if is_calm and not (end.cause or event.successor) else None
            if task is None or (spec := task.spec).outputs or spec.timeout or spec.stall_timeout:
                self._on_task_exited(event)
                is_calm = is_calm and self._has_only_plain_ends()
                continue
            del running[uid]
            release(task.index)
            if self._may_prefetch and self._queued:
                self._prefetch.ended_without_successor(task, now)
            settle(task)
            succeeded(task)
            apply(record := records.TaskEnded(now, uid, DONE, end))
            actions.append(record)
            flow.task_ended(task)

    def _has_only_plain_ends(self) -> bool:
        return not (
            self._stopping or self._placed_as or self._services or self._preempted or self._colocation.in_use
        )

    def _on_task_exited(self, event: events.TaskExited) -> None:
        if (task := self._running.pop(event.uid, None)) is None:
            return
        assert self._scheduler is not None, "a task has started, so the nodes have joined"
        successor = self._prefetch.remove(event.successor, started=True) if event.successor else None
        placed_as = self._placed_as.pop(task, task.index)
        if successor is None:
            if task not in self._services:
                self._scheduler.release(placed_as)
            if self._may_prefetch and event.end.cause is None and self._queued:
                self._prefetch.ended_without_successor(task, self._context.now)
            self._end_or_retry(task, event.end)
            return
        assert task.started is not None and task.layout is not None, "it has run"
        # The worker holds such news back for a moment, so the records get the time when the place changed hands.
        now = self._context.now
        self._context.now = min(now, task.started + event.seconds)
        # This comes first, since the task's end may requeue all that is queued, or stop all that runs.
        self._scheduler.pass_place(placed_as, successor.index)
        self._running[successor.spec.uid] = self._queued.pop(successor.index)
        self._end_or_retry(task, event.end)
        self._context.record(records.TaskStarted(self._context.now, successor.spec.uid, task.layout))
        self._context.now = now

    def _take_back(self, uid: str) -> None:
        """Queues a prefetched task again, or ends it if it has been canceled or no longer fits."""
        if (task := self._prefetch.remove(uid, started=False)) is None:
            return
        assert self._scheduler is not None, "a task has been prefetched, so the nodes have joined"
        canceled = self._stopping.pop(uid, None)
        waits = canceled is None and self._scheduler.idle.fits(task.spec.shape)
        self._scheduler.take_back(task.index, waits)
        if not waits:
            del self._queued[task.index]
        if canceled:
            self._end(task, CANCELED, AttemptEnd(cause=canceled))
        elif not waits:
            self._does_not_fit(task)

    def _end_or_retry(self, task: TaskState, end: AttemptEnd) -> None:
        """Decides what follows an attempt: a retry, the staging of outputs, or the task's end."""
        if self._preempted:
            end = preemption.attempt_end(self._preempted, task, end)
        uid, cause = task.spec.uid, end.cause
        self._timers.forget(uid)
        self._feeds.settle(task)
        if uid in self._stopping:
            stopped = self._stopping.pop(uid)
            # A launcher that is told to stop, or loses a node, can exit 0 although its ranks did not finish.
            if cause or task.spec_as_run.shape.launched:
                if stopped is None:
                    return  # It ends with the session, and a later one takes it up.
                cause = stopped
        if cause is None:
            self._health.succeeded(task)
        elif cause is end.cause and not self._preempted and self._walltime.was_warned(task):
            cause = Cause(
                "walltime", f"it stopped after SIG{task.spec.recipe.checkpoint_signal}, to continue later"
            )
        else:
            self._health.failed(task, cause)
        if cause is not end.cause:
            end = replace(end, cause=cause)
        retry = None
        if cause and self._scheduler:
            retry, end = retries.retry(task, self._context.now, end, partial(self._fits_somewhere, task))
        if cause and cause.kind == "canceled":
            self._end(task, CANCELED, end)
        elif retry:
            self._context.record(retry)
            self._flow.limits.stop_counting(task)
            self._pausing.add(task)
            self._context.at(self._context.now + timing.pause(task), partial(self._end_pause, task))
        elif task.spec.outputs and (cause is None or task.spec.stage_on_error):
            self._context.record(records.OutputsDue(self._context.now, uid, end))
            self._stage(task, task.spec.outputs)
        else:
            self._end(task, FAILED if cause else DONE, end)

    def _fits_somewhere(self, task: TaskState, shape: Shape) -> bool:
        return self._scheduler is not None and self._scheduler.idle.fits(shape)

    def _end_pause(self, task: TaskState) -> None:
        self._pausing.remove(task)
        self._admissible.append(task)

    def _on_staged(self, event: events.Staged) -> None:
        if (task := self._staging.pop(event.uid, None)) is None:
            return
        was_stopped = event.uid in self._stopping
        stopped = self._stopping.pop(event.uid, None)
        problem = Cause("staging", event.problem, topic=event.topic) if event.problem else None
        if was_stopped and stopped is None and problem:
            return
        if stopped and (problem or task.due is None):
            self._end(task, CANCELED, AttemptEnd(cause=stopped))
        elif due := task.due:
            # What a failed command did not write is no news.
            end = replace(due.end, cause=due.end.cause or problem)
            self._end(task, FAILED if end.cause else DONE, end)
        elif problem:
            self._end(task, FAILED, AttemptEnd(cause=problem))
        else:
            self._context.record(records.InputsStaged(self._context.now, event.uid))
            self._admissible.append(task)

    def _on_node_lost(self, node: str) -> None:
        if self._scheduler is None:
            return
        if not self._ending:
            self._remove_node(node, self._scheduler)
        for uid in self._prefetch.close(node):
            self._take_back(uid)

    def _remove_node(self, node: str, scheduler: Scheduler) -> None:
        if node not in self._lost_nodes:
            self._lost_nodes.add(node)
            self._context.record(records.NodeLost(self._context.now, node))
        cause = node_lost(node)
        for task in self._running.values():
            if task.layout and any(node in run.nodes for run in task.layout.runs):
                self._stop(task, cause)
        self._admissible += (self._queued.pop(index) for index in scheduler.remove_node(node))

    def _leaves_open(self, request: messages.Request) -> bool:
        if isinstance(request.message, messages.Update):  # It is left only if the job is being given back.
            return self._ending and self._stop_cause is None
        return self._ending and isinstance(request.message, work_requests.KINDS)

    def _on_join(self, request: messages.Request, join: messages.Join) -> None:
        self._joining = join

    def _cancel_session(self, cause: Cause) -> None:
        self._context.record(records.CancelAccepted(self._context.now, cause))
        self._stop_all(cause)

    def _is_under_way(self, task: TaskState) -> bool:
        uid = task.spec.uid
        return uid in self._running or uid in self._staging or uid in self._prefetch.tasks

    def _before_starts(self) -> None:
        """Stops the tasks that a waiting edit makes stale, applies it once they are gone, and clears up after it."""
        if self._ending:
            return
        if self._edits.is_waiting:
            under_way = (*self._running.values(), *self._staging.values())
            stale = [task for task in under_way if self._edits.makes_stale(task)]
            for task in stale:
                self._stop(task, None)
            # A prefetched task starts or comes back in a moment.
            if stale or self._prefetch.tasks:
                return
            self._apply_edit()
        if self._scheduler:  # The nodes have to take note of the moves.
            self._moves.start_next()

    def _apply_edit(self) -> None:
        """Applies the waiting edit, and has all that waits admitted again, since any task may have another spec."""
        if self._queued:
            self._requeue_all()
        self._placed_as = {task: self._placed_as.get(task, task.index) for task in self._running.values()}
        self._edits.apply()
        self._moves.due.append(events.MoveAside(self.state.replaced_count))
        self._flow = Flow(self._context, self._policy.on_failure)
        self._colocation.forget_who_waits()
        self._prefetch.forget_queues()
        self._walltime.deferred.clear()
        self._admissible.clear()
        self._feeds.clear()
        self._admissible += self._flow.waiting_parts()
        self._idling.on_work()

    def _cancel_tasks(self, uids: Iterable[str], cause: Cause) -> None:
        under_way = []
        for uid in uids:
            if (task := self.state.tasks.get(uid)) is None:
                continue
            if self._is_under_way(task):
                under_way.append(uid)
                self._stop(task, cause)
                if self._stopping[uid]:  # An earlier cause, such as a timeout, could lead to a retry.
                    self._stopping[uid] = cause
            elif task.ended is None:  # It has not started, or has been stopped for the job's end.
                if self._queued.pop(task.index, None) and self._scheduler:
                    self._scheduler.withdraw(task.index)
                self._walltime.deferred.pop(uid, None)
                self._end(task, CANCELED, AttemptEnd(cause=cause))
        if under_way:
            self._context.record(records.CancelAccepted(self._context.now, cause, tuple(under_way)))

    def _start_what_fits(self, scheduler: Scheduler) -> bool:
        """Admits the tasks that are ready, and starts those that get a place.

        Returns whether another round may start more.
        """
        actions_before = len(self._context.actions)
        has_freed_a_place = False
        if not any(task.state == WAITING and not task.failed_attempts for task in self._services):
            self._admissible += self._flow.ready_parts()
        self._admit_all(scheduler)
        for copies in () if self._ending else self._feeds.due(len(self._prefetch.tasks)):
            self._admit_copies(copies, scheduler)
        for task, turn in () if self._ending else self._flow.limits.due():
            self._admit(task, scheduler, turn)
        placed = [] if self._ending else scheduler.schedule()
        for index, layout in placed:
            task = self._queued.pop(index)
            timed = task.spec.duration or task.spec.recipe.checkpoint_signal
            if timed and timing.too_late_for(task, self._context.now, self.state.deadline):
                scheduler.release(index)
                self._defer(task)
                has_freed_a_place = True
            else:
                self._start(task, layout)
        return bool(self._admissible) or has_freed_a_place or actions_before != len(self._context.actions)

    def _admit_all(self, scheduler: Scheduler) -> None:
        while self._admissible and not self._ending:
            task = self._admissible.popleft()
            if isinstance(task, SweepState):
                first_turn = scheduler.issue_turns(task.sweep.size)
                copies = self._feeds.add(task, first_turn, self._flow.ways.of_rest(task))
                self._admissible.extendleft(reversed(copies))
            # After an edit, a task can come here twice.
            elif (
                task.state == WAITING
                and task.index not in self._queued
                and task.spec.uid not in self._staging
            ):
                self._admit(task, scheduler)

    def _admit_copies(self, copies: list[TaskState], scheduler: Scheduler) -> None:
        """Admits copies of one sweep, which have never been admitted."""
        if not (copies and self._goes_straight_in_line(copies[0], scheduler)):
            self._admissible += copies
            self._admit_all(scheduler)
            return
        shape, queued, way_of = copies[0].spec.shape, self._queued, self._flow.ways.of
        turn = self._feeds.turn_of(copies[0]) - copies[0].index
        for task in copies:
            queued[index := task.index] = task
            scheduler.submit(index, shape, way=way_of(task), turn=turn + index)

    def _goes_straight_in_line(self, task: TaskState, scheduler: Scheduler) -> bool:
        spec = task.spec
        is_special = (
            spec.inputs or spec.duration or spec.colocate or spec.exclusive or spec.recipe.checkpoint_signal
        )
        is_plain = not (is_special or spec.limit or task.attempts or self._health.avoided or self._services)
        return is_plain and scheduler.idle.fits(spec.shape)

    def _admit(self, task: TaskState, scheduler: Scheduler, turn: int = 0) -> None:
        """Takes a waiting task one step further: it is queued, staged, deferred, started or failed.

        A task that awaits another's start is left to `Colocation`, which gives it back later. One with `max_running`
        is left to `RunningLimits`, which gives it back with a `turn`.
        """
        spec = task.spec
        way = self._flow.ways.of(task)
        if spec.limit:
            self._flow.limits.stop_counting(task)  # It may have been queued before.
        if self._goes_straight_in_line(task, scheduler):
            self._queued[task.index] = task
            scheduler.submit(task.index, spec.shape, way=way, turn=self._turn_of(task))
        elif task in self._pausing or self._colocation.awaited_by(task):
            pass  # An edit has brought it here before its time.
        elif (hindrance := hindrance_of(task, self._context.now, self.state.deadline)) == "outputs":
            self._stage(task, spec.outputs)
        elif hindrance == "inputs":
            self._stage(task, spec.inputs)
        elif hindrance:
            self._defer(task)
        elif task in self._services:
            self._start(task, self._services[task])
        elif not scheduler.idle.fits(spec.shape):
            self._does_not_fit(task)
        elif spec.limit and not turn:
            self._flow.limits.hold(task, way, self._feeds.turn_of(task) or scheduler.issue_turn())
        elif constraint := self._colocation.constraint_for(task, scheduler.idle):
            only, avoid = as_submitted(task, constraint, scheduler.idle, self._health.avoided)
            if constraint.only and not only:
                message = (
                    f"{task.path} cannot run on the nodes of '{spec.colocate}', which are too few or gone"
                )
                self._context.notice("colocate", f"{message}. It runs elsewhere.")
            self._queued[task.index] = task
            self._flow.limits.count(task)
            scheduler.submit(task.index, spec.shape, only, avoid, way, self._turn_of(task) or turn)

    def _requeue_all(self) -> None:
        """Has the queued tasks admitted again, in their order, since the nodes to avoid have changed.

        Prefetched ones stay with their workers.
        """
        assert self._scheduler is not None, "only nodes that have joined can be avoided"
        tasks = [task for task in self._queued.values() if task.spec.uid not in self._prefetch.tasks]
        for task in tasks:
            self._scheduler.withdraw(self._queued.pop(task.index).index)
        self._admissible.extendleft(reversed(tasks))

    def _defer(self, task: TaskState) -> None:
        self._walltime.deferred[task.spec.uid] = task
        self._flow.limits.stop_counting(task)
        self._admissible += self._colocation.settle(task, None)

    def _stage(self, task: TaskState, transfers: tuple[Transfer, ...]) -> None:
        self._staging[task.spec.uid] = task
        self._context.actions.append(StageFiles(task, transfers))

    def _start(self, task: TaskState, layout: Layout) -> None:
        context, spec = self._context, task.spec
        self._running[spec.uid] = task
        context.record(records.TaskStarted(context.now, spec.uid, layout))
        context.actions.append(StartTask(task, layout))
        if self._colocation.in_use:
            self._admissible += self._colocation.settle(task, layout)
        if spec.timeout or spec.stall_timeout:
            self._timers.start(task)

    def _does_not_fit(self, task: TaskState) -> None:
        if self._lost_nodes:
            cause = Cause("node_lost", "it no longer fits the nodes that are left")
        else:
            cause = Cause("pilot", "it does not fit the nodes that the job was granted; ask for more of them")
        self._end(task, FAILED, AttemptEnd(cause=cause))

    def _end(self, task: TaskState, state: State, end: AttemptEnd) -> None:
        self._context.record(records.TaskEnded(self._context.now, task.spec.uid, state, end))
        self._flow.task_ended(task)
        self._feeds.settle(task)
        if self._colocation.in_use:
            self._admissible += self._colocation.settle(task, None)
        if state == FAILED and (why := policy.reason_to_stop(task, self.state, self._policy)):
            self._stop_for_failure(why)

    def _stop_for_failure(self, why: str) -> None:
        if self._policy.keeps_open and not self._ending:
            self._end_work_but_stay(why)
        else:
            self._stop_all(Cause("skipped", why))

    def _end_if_nothing_to_do(self) -> None:
        """Gives the allocation back if nothing more can happen in it."""
        counts, deferred = self.state.counts, self._walltime.deferred
        serving = sum(task.spec.uid in self._running for task in self._services)
        if self._ending or counts[RUNNING] > serving:
            return
        # A task that awaits a deferred one cannot start in this job either.
        held_back = self._feeds.count_held_back() if deferred else 0
        stuck = len(deferred) + held_back + self._colocation.count_awaiting() if deferred else 0
        if counts[WAITING] > stuck:
            return
        if self._flow.held and self._has_client:
            return
        if deferred and not self._walltime.confirm():
            return
        if deferred or self._flow.open or self._flow.dependents.held:
            self._stop_all(policy.standstill_cause(deferred.values(), self._flow, held_back))
        else:
            self._idling.on_nothing_to_do()

    def _end_if_saved(self, cause: Cause) -> None:
        """Ends a preempted job once no task is left that can use its grace time."""
        if self._ending:
            return
        self._admissible += self._flow.ready_parts()  # The last task of a pipeline may have finished.
        if self._services.keys() >= {*self._running.values()} and not any(
            task.due for task in self._staging.values()
        ):
            self._stop_all(cause)

    def _stop_all(self, cause: Cause | None) -> None:
        """Begins the session's end, and tells the tasks that are under way to stop."""
        # Another task's failure is no reason to withhold the results of one that has finished.
        spared = cause is not None and cause.kind == "skipped"
        if self._policy.keeps_open and self._idling.is_idle:
            cause = None  # Nothing is cut short, so the session ends as its tasks have.
        if not self._ending:
            self._ending, self._stop_cause = True, cause
            self._takes_no_more(cause)
        prefetched = (task for task, _ in self._prefetch.tasks.values())
        for task in (*prefetched, *self._running.values(), *self._staging.values()):
            if not (spared and task.due):
                self._stop(task, None)

    def _takes_no_more(self, cause: Cause | None) -> None:
        """Is called when no further task will start in this job. Only a pilot among others has anybody to tell."""

    def _stop(self, task: TaskState, cause: Cause | None) -> None:
        if task.spec.uid not in self._stopping:
            self._stopping[task.spec.uid] = cause
            self._context.actions.append(StopTask(task.spec.uid))
