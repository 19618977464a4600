"""Plays a user's script, which answers callbacks and brings more work."""

from ensemble.model.cause import Cause
from ensemble.session.messages import Close, Update
from tests.support.simulator.sweeps import with_sweeps


class Script:
    """Is the `Listener` of a simulated `AppManager` or `Executor`."""

    def __init__(self, world, client):
        self._world, self._random, self._workflows = world, world.random, world.workflows
        self._client, self.state = client, client.state
        self._is_executor = world.workflows.user == "executor"
        self._next_call = world.timeline.now + 4 * self._random.random()
        self._has_closed = False

    @property
    def unanswered(self):
        return [each.message for each in self._client.unanswered if isinstance(each.message, Update)]

    def act(self, say, interruptible):
        answering = {update.answered for update in self.unanswered}
        for uid, pipeline in self.state.pipelines.items():
            if pipeline.held and uid not in answering:
                self._client.send(self._callback(pipeline))
                return True
        if not self._is_executor or self._has_closed or self._world.timeline.now < self._next_call:
            return False
        if self._workflows.additions_left:
            self._workflows.additions_left -= 1
            self._next_call = self._world.timeline.now + 4 * self._random.random()
            self._client.send(
                Update((with_sweeps(self._workflows.pipeline()),), groups=dict(self._workflows.groups))
            )
        else:
            self._has_closed = True
            self._client.send(Close())
        return True

    def _callback(self, caller):
        random, faults, workflows = self._random, self._world.faults, self._workflows
        update = {"answered": caller.spec.uid}
        pipelines = [each for each in self.state.pipelines.values() if not each.spec.services]
        if workflows.additions_left and random.random() < 0.5:
            workflows.additions_left -= 1
            changed = random.choice(pipelines)
            ahead = changed.stages[max(0, changed.begun - 1) :]
            kept = [stage.spec.uid for stage in ahead if random.random() < 0.8]
            update["revised"] = {changed.spec.uid: (*kept, workflows.stage())}
            update["added"] = (workflows.pipeline(),) if random.random() < 0.3 else ()
        if faults.happens("suspended pipeline"):
            update["suspended"] = {random.choice(pipelines).spec.uid: random.random() < 0.5}
        if faults.happens("failed callback"):
            update["failed"] = {random.choice(pipelines).spec.uid: Cause("exit", "it raised")}
        return Update(**update, groups=dict(workflows.groups))
