"""Plays a job's workers: it takes the core's actions, and gathers the events that answer them."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from ensemble.journal.task_state import TaskState
from ensemble.model.attempt import AttemptEnd, Usage
from ensemble.model.cause import Cause
from ensemble.pilot.core import events
from launch_methods.layout import Layout

FAILURE = Cause("exit", "it exited with code 1")
OUT_OF_MEMORY = Cause("out_of_memory", "it was killed for using too much memory")


class Fate(NamedTuple):
    """Says how an attempt goes if nothing stops it."""

    seconds: float = 10
    cause: Cause | None = None
    usage: Usage | None = None
    stderr: str = ""


ENDLESS = Fate(math.inf)


@dataclass(eq=False, slots=True)
class PlayedAttempt:
    task: TaskState
    layout: Layout
    started: float

    @property
    def uid(self):
        return self.task.spec.uid


class Workers:
    """Ends each attempt as `fate(task)` says, or at once when it is stopped. Staging is left to the caller to end.

    It refuses what real workers could not do, such as a second attempt beside the first.
    """

    def __init__(self, timeline, fate):
        self.timeline, self._fate = timeline, fate
        self.running = {}
        """The attempts, by uid."""
        self.staging = []
        self.prefetched = {}
        """Each task and its node, by uid."""
        self.stopped = []
        """The uids that the core has told to stop."""
        self._news = []

    def take_news(self):
        news, self._news = self._news, []
        return news

    def post(self, *news):
        self._news += news

    def perform(self, actions):
        for action in actions:
            if isinstance(action, events.StartTask):
                self.start(action.task, action.layout)
            elif isinstance(action, events.StopTask):
                self.stopped.append(action.uid)
                self.stop(action.uid)
            elif isinstance(action, events.PrefetchTask):
                self.prefetch(action.task, action.node)
            elif isinstance(action, events.StageFiles):
                self.stage(action.task)
            elif isinstance(action, events.MoveAside):
                self.timeline.after(0, self.post, events.MovedAside(action.replaced))
            elif isinstance(action, events.ReleaseNodes):
                self.timeline.after(0.1, self.post, events.NodesGivenBack())
            else:
                raise NotImplementedError(action)

    def start(self, task, layout):
        uid = task.spec.uid
        assert uid not in self.running and uid not in self.prefetched, "two attempts at once"
        attempt = self.running[uid] = PlayedAttempt(task, layout, self.timeline.now)
        fate = self._fate(task)
        self.timeline.after(fate.seconds, self.end, attempt, fate)

    def stop(self, uid):
        if attempt := self.running.get(uid):
            self.timeline.after(0, self.end, attempt, Fate(0, Cause("signal", "it got SIGTERM")))

    def prefetch(self, task, node):
        uid = task.spec.uid
        assert uid not in self.running and uid not in self.prefetched, "two attempts at once"
        self.prefetched[uid] = task, node

    def stage(self, task):
        assert task.spec.uid not in self.running, "files are staged under a running attempt"
        self.staging.append(task.spec.uid)

    def end_staging(self, uid, problem=None):
        self.staging.remove(uid)
        self.post(events.Staged(uid, problem))

    def end(self, attempt, fate, successor=None):
        """Ends an attempt, unless it has ended. `successor` is the prefetched task that takes its place."""
        if self.running.get(attempt.uid) is not attempt:
            return
        del self.running[attempt.uid]
        end = AttemptEnd(1 if fate.cause else 0, fate.cause, fate.usage)
        self.post(events.TaskExited(attempt.uid, end, successor, self.timeline.now - attempt.started))
        if successor:
            self.start(self.prefetched.pop(successor)[0], attempt.layout)
