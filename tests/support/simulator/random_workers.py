"""Plays workers whose tasks fail, hang, take each other's places, and exit 0 when they are cut off."""

import math

from ensemble.model.attempt import AttemptEnd
from ensemble.model.cause import Cause
from ensemble.pilot import causes
from ensemble.pilot.core import events
from ensemble.worker import protocol
from launch_methods.registry import FORK
from tests.support.simulator.timeline import Timeline
from tests.support.simulator.workers import ENDLESS, FAILURE, OUT_OF_MEMORY, Fate, Workers

LOST = AttemptEnd(cause=Cause("node_lost", "its worker was lost"))


class _JobTime(Timeline):
    """Is the world's time without the job's suspensions."""

    def __init__(self, timeline):
        self._timeline, self._suspended, self._suspended_until = timeline, 0.0, 0.0

    @property
    def now(self):
        return max(self._timeline.now, self._suspended_until) - self._suspended

    def suspend(self, seconds):
        self._suspended += seconds
        self._suspended_until = self._timeline.now + seconds

    def after(self, seconds, act, *arguments):
        if seconds != math.inf:
            self._call_at(self.now + seconds, act, arguments)

    def _call_at(self, time, act, arguments):
        self._timeline.after(time + self._suspended - self._timeline.now, self._call, time, act, arguments)

    def _call(self, time, act, arguments):
        if time + self._suspended > self._timeline.now + 1e-6:
            self._call_at(time, act, arguments)
        else:
            act(*arguments)


class RandomWorkers(Workers):
    """Tells the world's `truth` what really happens to each attempt, and the pilot what real workers would."""

    def __init__(self, world, job, on_news):
        super().__init__(_JobTime(world.timeline), self._random_fate)
        self._world, self._random, self._truth, self._on_news = world, world.random, world.truth, on_news
        self._job, self.nodes = job, list(job.nodes)
        """Those that have not been lost."""
        self.released = {}
        """When each node was given back."""
        self.is_connected, self.has_ended = True, False
        self._doomed = set()
        """The attempts that have been signaled, and so will not finish their work."""

    def post(self, *news):
        # Staging is the pilot's own work, and needs no worker.
        if self.is_connected or isinstance(news[0], events.Staged):
            super().post(*news)
            self._on_news()

    def start(self, task, layout):
        if not self.is_connected:  # The pilot has yet to hear of that.
            return
        assert set(layout.node_names) <= set(self.nodes), "placed on a lost node"
        assert task.spec.uid not in self.staging, "an attempt starts while its files are staged"
        super().start(task, layout)
        self._truth.on_start(self.running[task.spec.uid], self._job)

    def stop(self, uid):
        if uid in self.prefetched:
            self.timeline.after(0.001, self._give_back, uid)
        elif attempt := self.running.get(uid):
            self._truth.on_stop(attempt, self.timeline.now - attempt.started)
            # It may finish by itself while the order is on its way.
            self.timeline.after(self._random.choice([0, 0.01, 1]), self._signal, attempt)

    def prefetch(self, task, node):
        assert node in self.nodes, "prefetched to a lost node"
        super().prefetch(task, node)
        self.timeline.after(protocol.PREFETCH_SECONDS, self._give_back, task.spec.uid)

    def stage(self, task):
        assert task.spec.uid not in self.staging, "the same files are staged twice at once"
        super().stage(task)
        self._truth.sandboxes.on_use(task.spec.uid)
        self.timeline.after(self._random.choice([0.001, 0.5]), self._finish_staging, task)

    def end(self, attempt, fate, successor=None):
        if self.running.get(attempt.uid) is not attempt or attempt in self._doomed:
            return
        self._truth.on_end(attempt, "failed" if fate.cause else "succeeded")
        if fate.cause is None and not attempt.task.spec_as_run.shape.launched and self.is_connected:
            place = attempt.layout.node_of(0), attempt.task.spec_as_run.shape
            waiting = self.prefetched.items()
            successor = next((uid for uid, (task, node) in waiting if (node, task.spec.shape) == place), None)
        if successor:
            self._world.faults.note("start by a worker")
            self._truth.successors.add(successor)
        super().end(attempt, fate, successor)

    def lose(self, node):
        """Ends all that ran on a node, and tells the pilot in the order in which its connections would."""
        self.nodes.remove(node)
        self.post(events.NodeLost(node))
        for uid in [uid for uid, (_, where) in self.prefetched.items() if where == node]:
            self._give_back(uid)
        for attempt in [each for each in self.running.values() if node in each.layout.node_names]:
            self._cut_off(attempt)
            if attempt.task.spec_as_run.shape.launched and self._random.random() < 0.5:
                self._world.faults.note("exit 0 when cut off")
                self.post(events.TaskExited(attempt.uid, AttemptEnd(0)))
            else:
                self.post(events.TaskExited(attempt.uid, LOST))

    def release(self, action):
        """Gives nodes back to the batch system after a moment, unless that refuses."""
        assert self._job.nodes[0] in action.kept, "the pilot's own node is given back"

        def finish():
            if self._world.faults.are_on and self._random.random() < 0.2:
                self.post(events.NodesKept("scontrol has failed"))
                return
            busy = {node for attempt in self.running.values() for node in attempt.layout.node_names}
            assert not busy & action.nodes, "a node is given back under a task"
            self._world.faults.note("shrinking")
            self.nodes = [node for node in self.nodes if node in action.kept]
            for node in set(self._job.nodes) - action.kept:
                self.released.setdefault(node, self.timeline.now)
            self.post(events.NodesGivenBack())

        self.timeline.after(self._random.choice([0.01, 3]), finish)

    def disconnect(self):
        """Has the workers end their tasks without a word, since they were signaled or have lost the pilot."""
        self.is_connected = False
        for attempt in self.running.values():
            self._doomed.add(attempt)
            self.timeline.after(self._random.uniform(0, protocol.GRACE_SECONDS), self._cut_off, attempt)

    def end_all(self):
        self.is_connected, self.has_ended = False, True
        for attempt in list(self.running.values()):
            self._cut_off(attempt)

    def _random_fate(self, task):
        spec, faults = task.spec, self._world.faults
        if task.stage.pipeline.spec.services:
            return ENDLESS
        if (spec.timeout or spec.stall_timeout) and faults.happens("hanging task"):
            return ENDLESS
        seconds = self._random.random() * self._world.workflows.task_seconds
        if spec.stall_timeout:
            self.timeline.after(seconds / 2, self.post, events.TaskActive(spec.uid))
        failure = OUT_OF_MEMORY if spec.retry_memory else FAILURE
        return Fate(seconds, failure if faults.happens("failed task") else None)

    def _signal(self, attempt):
        if self.running.get(attempt.uid) is attempt and attempt not in self._doomed:
            self._doomed.add(attempt)
            self.timeline.after(self._random.choice([0, 0.1, 3]), self._end_when_signaled, attempt)

    def _end_when_signaled(self, attempt):
        """Ends an attempt that the pilot has stopped. The product's own code reads the worker's message."""
        if self.running.get(attempt.uid) is not attempt:
            return
        self._cut_off(attempt)
        status = self._random.choice([0, -15])
        if not status:
            self._world.faults.note("exit 0 when cut off")
        ended = protocol.Ended(op="ended", id=0, status=status, report="", stderr="")
        # A launcher may have gone before its worker looks.
        if not attempt.task.spec_as_run.shape.launched or self._random.random() < 0.5:
            ended["interrupted"] = True
        self.post(*causes.interpret(ended, attempt.task, attempt.layout, FORK))

    def _cut_off(self, attempt):
        if self.running.get(attempt.uid) is attempt:
            del self.running[attempt.uid]
            self._truth.on_end(attempt, "cut off")

    def _give_back(self, uid):
        if self.prefetched.pop(uid, None):
            self.post(events.TaskReturned(uid))

    def _finish_staging(self, task):
        uid = task.spec.uid
        was_stopped = uid in self.stopped and self._random.random() < 0.5
        has_failed = was_stopped or self._world.faults.happens("failed staging")
        if not (has_failed or self.has_ended):
            self._truth.on_staged(task)
        self.end_staging(uid, "the copy failed" if has_failed else None)
