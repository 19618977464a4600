"""Brings a script that is resumed to where its session stopped, if incremental runs have revised that session.

Its journal then has workflows that the script no longer builds, so the replay goes by the last state alone.
"""

import heapq
from collections import deque
from collections.abc import Collection
from dataclasses import dataclass, field
from math import inf

from ensemble.client.manager.replay import Replay
from ensemble.client.manager.script_uids import Part
from ensemble.exceptions import Refused
from ensemble.journal.task_state import PipelineState
from ensemble.workflow.pipeline import Pipeline


@dataclass
class RevisedReplay(Replay):
    """Matches the stages that have begun in the order in which they ended, and calls their callbacks again."""

    _ahead: deque[PipelineState] = field(default_factory=deque)
    _stages: list[tuple[float, str, int]] = field(default_factory=list)
    """The next stage of each pipeline: when it ended, the pipeline's uid, and its position."""

    def play(self, workflow: Collection[Pipeline]) -> bool:
        changes, state = self.changes, self.changes.state
        changes.workflow = workflow
        if self.history:
            while self.history:
                state.apply(self.history.popleft())
            self._ahead += (each for each in state.pipelines.values() if each.spec.is_written)
        batch = self._ahead[0].spec.batch if self._ahead else 0
        self._match_new(batch)
        while self._stages:
            _, uid, position = heapq.heappop(self._stages)
            pipeline, size = state.pipelines[uid], len(workflow)
            self._match_stage(pipeline, position)
            changes.objects.show_stage(stage := pipeline.stages[position], position, state)
            if stage.called_back and (problem := changes.call_back(uid, stage)):
                raise Refused(f"while the session was being replayed, {problem.full_message}")
            self._queue(pipeline, position + 1)
            if len(workflow) != size:
                self._match_new(batch)
        self._unmatched += (each.spec.uid for each in self._ahead if each.spec.batch == batch)
        self._match_pipelines()  # It refuses, if any is left.
        changes.admit(changes.objects.pipelines.values())
        changes.catch_up(changes.objects.pipelines)
        changes.due.clear()
        return not self._ahead

    def _match_new(self, batch: int) -> None:
        for _ in self._unmatched_objects():
            if self._ahead and self._ahead[0].spec.batch == batch:
                self._unmatched.append((pipeline := self._ahead.popleft()).spec.uid)
                self._queue(pipeline, 0)
        self._match_pipelines()

    def _queue(self, pipeline: PipelineState, position: int) -> None:
        if position < pipeline.begun:
            stage = pipeline.stages[position]
            ended = max(task.ended or inf for task in stage.tasks)
            heapq.heappush(self._stages, (ended, pipeline.spec.uid, position))

    def _give_uid(self, part: Part, uid: str) -> None:
        assert self.changes.uids is not None, "a revised session needs them"
        self.changes.uids.take_over(part, uid)
