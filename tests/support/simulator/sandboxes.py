"""Knows which revision of each task has left files and a result, and checks reruns and moves against that."""

from collections import Counter
from itertools import count
from typing import NamedTuple

from ensemble.model.graph import members_of
from ensemble.model.states import DONE


class _Result(NamedTuple):
    command: str
    revision: int
    began: int
    ended: int


def _command(spec):
    return spec.recipe.programs[0].executable


class Sandboxes:
    """`state` is what is committed. Time is counted in starts and ends, since clocks can be wrong."""

    def __init__(self, state, check):
        self._state, self._check, self._moments = state, check, count()
        self.kept = set()
        """The tasks for which the user has ever accepted a change."""
        self._revisions = Counter()
        """How often a committed edit has had each task start over, or taken it out."""
        self._files_of = {}
        """By uid, the revision that has made the sandbox."""
        self._replaced = set()
        """The names of the directories of replaced results."""
        self._running, self._results = {}, {}

    def on_revised(self, uids):
        self._revisions.update(uids)

    def on_use(self, uid):
        revision = self._revisions[uid]
        self._check(self._files_of.setdefault(uid, revision) == revision, f"{uid} starts on its old files")

    def on_start(self, task):
        uid = task.spec.uid
        self.on_use(uid)
        self._running[uid] = _Result(_command(task.spec), self._revisions[uid], next(self._moments), 0)

    def on_end(self, uid, has_succeeded):
        begun = self._running.pop(uid)
        if has_succeeded:
            self._results[uid] = begun._replace(ended=next(self._moments))

    def move(self, move):
        """Does what `replaced.carry_out` does with a default sandbox."""
        number, _, uid = move.directory.name.partition("-")
        self._check(int(number) <= self._state.replaced_count, f"{uid} is moved before its edit is committed")
        if move.directory.name in self._replaced or not (move.is_certain or uid in self._files_of):
            return
        self._replaced.add(move.directory.name)
        self._check(uid not in self._running, f"{uid} is moved while it runs")
        readers = (self._state.tasks[each] for each in self._running.keys() & self._state.tasks.keys())
        self._check(
            not any(uid in self._named_by(each) for each in readers), f"{uid} is moved while it is read"
        )
        self._check(self._files_of.pop(uid, -1) < self._revisions[uid], f"the new files of {uid} are moved")

    def check_success(self, task):
        uid = task.spec.uid
        result = self._results[uid]
        self._check(result.revision == self._revisions[uid], f"{uid} is done by an attempt that was replaced")
        self._check(result.command == _command(task.spec) or uid in self.kept, f"{uid} has done its old work")

    def check_up_to_date(self, written):
        """Checks that all tasks have done their written work, after all that they come after."""
        tasks = self._state.tasks
        submitted = (task.spec for task in tasks.values() if task.stage.pipeline.spec.submitted)
        for spec in (*written, *submitted):
            task = tasks[spec.uid]
            self._check(task.state == DONE and spec.uid in self._files_of, f"{spec.uid} has no result")
            if spec.uid in self.kept:
                continue
            result, stages = self._results[spec.uid], task.stage.pipeline.stages
            self._check(result.command == _command(spec), f"{spec.uid} keeps the result of its old work")
            earlier = (each.spec.uid for stage in stages[: stages.index(task.stage)] for each in stage.tasks)
            for uid in (*earlier, *self._named_by(task)):
                self._check(self._results[uid].ended < result.began, f"{spec.uid} is older than {uid}")

    def _named_by(self, task):
        named = {uid for each in task.spec.after for uid in members_of(each.group, self._state.groups)}
        return named & self._state.tasks.keys()  # A submitted task can name one that has left.
