"""Checks each step of a core against what the core has been told, and against what its workers really run."""

from collections import Counter

from ensemble.journal import records
from ensemble.model.states import CANCELED, DONE, FAILED, FINAL, RUNNING
from ensemble.pilot.core import events
from ensemble.pilot.core.retries import MOST_FREE_RETRIES
from ensemble.session.messages import Request
from tests.support.simulator.workflows import SERVICE


class CoreChecks:
    """Follows the events and actions of one job's core, and raises `AssertionError` for a step that is wrong."""

    def __init__(self, core, workers, is_pooled):
        self._core, self._state, self._workers = core, core.state, workers
        self.is_pooled = is_pooled
        """Whether the core has only the tasks that it was given, without their stages."""
        self.under_way = {}
        """By uid, the tasks that were started or prefetched, and whose answer the core has not had."""
        self._staging, self._stopped = set(), set()
        self._told = []
        self._has_client, self._is_moving = True, False
        self._has_to_end = self._is_releasing = False

    def repeatable(self, news, random):
        """Returns an earlier event that may come again.

        The controller knows which attempt a report is about, and drops one for an earlier attempt.
        """
        busy = {*self.under_way, *self._staging, *(getattr(each, "uid", "") for each in news)}
        return [
            each
            for each in random.sample(self._told, bool(self._told))
            if getattr(each, "uid", 0) not in busy
        ]

    def after_step(self, now, news, actions):
        state, changed = self._state, set()
        self._stopped.update(action.uid for action in actions if isinstance(action, events.StopTask))
        for event in news:
            self._check_event(event)
        for action in actions:
            if isinstance(action, events.StartTask):
                self._check_start(action.task, now)
            if isinstance(action, events.StartTask | events.PrefetchTask):
                self.under_way[action.task.spec.uid] = action.task
            elif isinstance(action, events.StageFiles):
                self._staging.add(action.task.spec.uid)
            elif isinstance(action, events.MoveAside):
                self._is_moving = True
            elif isinstance(action, events.ReleaseNodes):
                self._is_releasing = True
            elif isinstance(action, records.TaskStarted | records.TaskRetried | records.TaskEnded):
                changed.add(action.uid)
        if state.sweeps:
            stages = (stage for pipeline in state.pipelines.values() for stage in pipeline.stages)
            assert +state.counts == sum(map(_counts, stages), Counter())
        else:
            assert +state.counts == Counter(task.state for task in state.tasks.values())
        assert not (self._core.has_ended and (self.under_way or self._staging)), (
            "the job has ended around a live task"
        )
        # A walk over all tasks would give every copy of a sweep an object, and so hide what is to be tested.
        for task in state.in_memory():
            if self._core.has_ended or task.spec.uid in changed:
                self._check_task(task, now)

    def check_not_stuck(self):
        """Checks that something can still happen. The walltime would hide it if not."""
        core, tasks = self._core, self._state.tasks
        works = any(
            not tasks[uid].stage.pipeline.spec.services or uid in self._stopped for uid in self.under_way
        )
        waits = self._staging or core.next_timer is not None or (core.awaits_client and self._has_client)
        waits = waits or (self.is_pooled and not (self._state.unfinished or self._has_to_end))
        assert core.has_ended or works or waits or self._is_moving or self._is_releasing, "the run would hang"

    def _check_event(self, event):
        if isinstance(event, events.TaskExited | events.Staged | Request):
            self._told.append(event)
        if isinstance(event, events.ClientGone):
            self._has_client = False
        elif isinstance(event, records.JobClosing):
            self._has_to_end = True
        elif isinstance(event, events.NodesGivenBack | events.NodesKept):
            self._is_releasing = False
        elif isinstance(event, events.MovedAside):
            self._is_moving = False
        elif isinstance(event, events.Staged):
            self._staging.discard(event.uid)
            self._stopped.discard(event.uid)
        elif isinstance(event, events.TaskExited | events.TaskReturned) and event.uid in self.under_way:
            task = self.under_way.pop(event.uid)
            # A launcher that was told to stop is not believed.
            is_doubtful = task.spec_as_run.shape.launched and event.uid in self._stopped
            self._stopped.discard(event.uid)
            if isinstance(event, events.TaskExited) and not (
                event.end.cause or is_doubtful or event.uid == SERVICE
            ):
                assert task.state == DONE or task.due, f"the success of {event.uid} was dropped"

    def _check_start(self, task, now):
        spec = task.spec
        assert task.staged or not spec.inputs, "started before its inputs were staged"
        assert now + spec.duration <= self._state.deadline or not spec.duration, "started too late"
        assert not self._has_to_end, "started in a job that was told to end"
        layouts = (attempt.layout for attempt in self._workers.running.values())
        cpus = [(rank.node, cpu) for layout in layouts for rank in layout.ranks() for cpu in rank.slot.cpus]
        assert len(cpus) == len(set(cpus)), "a CPU is given twice"

    def _check_task(self, task, now):
        state, attempts = self._state, task.all_attempts
        assert (task.cause is not None) == (task.state in (FAILED, CANCELED))
        assert task.state in FINAL or state.ended is None
        assert self.is_pooled or task.stage.unfinished == sum(
            count for each, count in _counts(task.stage).items() if each not in FINAL
        )
        assert [each.number for each in attempts] == list(range(1, task.attempts + 1))
        for each in attempts:
            assert (each.ended is None) == (each.state == RUNNING)
            assert each.ended is not None or (each is attempts[-1] and task.state == RUNNING)
            assert (each.end.cause is None) == (each.state in (RUNNING, DONE))
            if each.job == len(state.jobs):  # The others' times are from other clocks.
                assert state.job.ready <= each.started <= (each.ended or now) <= now
        kinds = Counter(each.end.cause.kind if each.excused else "charged" for each in task.failed_attempts)
        assert kinds["charged"] <= task.spec.retries and kinds["node_lost"] <= MOST_FREE_RETRIES


def _counts(stage):
    """Counts a stage's tasks by state, and leaves the copies of its sweeps as they are."""
    counts = Counter(task.state for task in stage.in_memory)
    for each in stage.sweeps:
        counts[each.rest.state] += each.rest.copies
        counts[DONE] += sum(1 for _ in stage.tasks.packed_positions(each.positions))
    return counts
