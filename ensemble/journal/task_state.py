"""Holds what a session knows of one pipeline, one stage and one task. Only `state.py` changes these."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from posixpath import join, normpath
from typing import TYPE_CHECKING, NamedTuple

from ensemble.journal import records
from ensemble.model.attempt import NO_END, Attempt, AttemptEnd, Usage
from ensemble.model.cause import Cause
from ensemble.model.results import Value, rules_digest
from ensemble.model.states import (
    DONE,
    PENDING,
    State,
)
from ensemble.model.task import InputFile, PipelineSpec, StageSpec, TaskSpec, Values
from launch_methods.layout import Layout

if TYPE_CHECKING:
    from ensemble.journal.swept import StageTasks, SweepState

_EARLIER_RULES = "`results` was edited while the task ran; the next incremental run takes the new ones"


@dataclass(eq=False, slots=True)
class PipelineState:
    """Holds how far a pipeline has got."""

    spec: PipelineSpec
    stages: list["StageState"] = field(default_factory=list)
    opened: int = 0
    """How far it has got. Running failed tasks again takes this back."""
    begun: int = 0
    """How far it has ever got. These stages can no longer be revised."""
    suspended: bool = False
    held: bool = False
    """Whether it waits for a callback."""
    ended: bool = False
    cause: Cause | None = None

    @property
    def name(self) -> str:
        return self.spec.name or self.spec.uid


@dataclass(eq=False, slots=True)
class StageState:
    """Holds a stage's tasks, and how many of them have not ended."""

    spec: StageSpec
    pipeline: PipelineState
    unfinished: int
    tasks: "list[TaskState] | StageTasks" = field(default_factory=list)
    called_back: bool = False

    @property
    def sweeps(self) -> Sequence["SweepState"]:
        return () if isinstance(self.tasks, list) else self.tasks.sweeps

    @property
    def in_memory(self) -> Collection["TaskState"]:
        """Returns its tasks, but of its sweeps only the copies that have an object. They are in no order."""
        return self.tasks if isinstance(self.tasks, list) else self.tasks.in_memory.values()

    def undone_where(self, is_wanted: Callable[["TaskState"], object]) -> list["TaskState"]:
        """Returns the wanted ones of its tasks that are not done, in order, without a walk over its sweeps.

        `is_wanted` must not go by a task's texts, since it is asked once for the rest of each sweep.
        """
        for each in self.sweeps:
            if each.rest.copies and is_wanted(each.rest):
                self.make_rest(each)
        found = [task for task in self.in_memory if task.state != DONE and is_wanted(task)]
        return sorted(found, key=lambda task: task.index) if self.sweeps else found

    def make_rest(self, sweep: "SweepState") -> None:
        """Gives an object to each copy of the sweep that has never had one."""
        assert not isinstance(self.tasks, list), "it has a sweep"
        for position in reversed(sweep.positions):  # Copies are taken from the front.
            if not sweep.rest.copies:
                break
            if not self.tasks.is_packed(position):
                self.tasks.at(position)

    @property
    def path(self) -> str:
        return f"{self.pipeline.name}/{self.spec.name or self.spec.uid}"


@dataclass(eq=False, slots=True)
class TaskState:
    """Holds what is known of a task: its state and its attempts.

    Most tasks have one attempt, which ends as they do. So the latest attempt is held in the task's own fields,
    and becomes an `Attempt` only when the two part ways. `all_attempts` hides that.
    """

    spec: TaskSpec
    stage: StageState
    index: int
    state: State = PENDING
    attempts: int = 0
    job: int = 0
    """The number of the job that ran its latest attempt; 0 before the first."""
    started: float | None = None
    ended: float | None = None
    layout: Layout | None = None
    """Where its latest attempt ran: as observed, if the launcher chose the places."""
    end: AttemptEnd = NO_END
    """How it has ended, once it has."""
    closed_attempts: tuple[Attempt, ...] = ()
    """All attempts but one that is still held in the fields above."""
    failed_attempts: tuple[Attempt, ...] = ()
    """The attempts that have failed and been retried since the user last started it."""
    staged: bool = False
    """Whether its inputs are in place. They are not copied again over what an attempt has made of them."""
    staged_at: float = 0
    fresh_starts: int = 0
    """How often the user has had it start afresh, with its inputs staged anew."""
    due: records.OutputsDue | None = None
    cut_off: bool = False
    """Whether it ended only because the session did."""
    revision: int = 0
    """How many of its results have been replaced. Each time, its attempts are counted anew."""
    outdated: bool = False
    """Whether a task that it comes after has run again since it was done."""
    earlier_spec: TaskSpec | None = None
    """The one that its latest attempt began with, if an edit has given it another without a rerun."""
    holder: int = 0
    """With pools, the number of the job that it is assigned to, if any."""
    copies: int = 1
    """How many tasks it stands for. Only the rest of a sweep has another number. See `swept.py`."""

    @property
    def spec_as_run(self) -> TaskSpec:
        return self.earlier_spec or self.spec

    @property
    def path(self) -> str:
        return f"{self.stage.path}/{self.spec.name or self.spec.uid}"

    @property
    def table_values(self) -> Values:
        """Returns the values of its sweeps, with the cells of their CSV rows that no placeholder uses."""
        return self.spec.values + self.stage.pipeline.spec.other_columns + self.spec.other_columns

    @property
    def result_values(self) -> dict[str, Value]:
        """Returns its results by name. One that its `results` names and that it does not have is None."""
        named: dict[str, Value] = {rule.name: None for rule in self.spec.results if rule.name}
        if (found := self.end.results) is None:
            return named
        return named | {name: None for name, _ in found.notes if name} | found.as_dict()

    @property
    def result_notes(self) -> list[str]:
        """Returns why some of its results are empty."""
        notes = self.end.results.notes if self.end.results else ()
        found = [f"{name}: {note}" if name else note for name, note in notes]
        return [*found, _EARLIER_RULES] if self.has_earlier_results else found

    @property
    def has_earlier_results(self) -> bool:
        """Returns whether it is done, and its values were taken by another `results` than it has now."""
        if self.state != DONE or self.earlier_spec is None or not (rules := self.spec.results):
            return False
        return not self.end.results or self.end.results.rules != rules_digest(rules)

    @property
    def is_settled(self) -> bool:
        """Returns whether it is done, and an incremental run has nothing to make up for, such as its results."""
        if self.state != DONE or self.outdated or self.earlier_spec:
            return False
        return (
            bool(self.end.results and self.end.results.rules) if self.spec.results else not self.end.results
        )

    @property
    def log_name(self) -> str:
        """Returns what marks its lines in a node's log. Its replaced results have had the same numbers of attempts."""
        return f"{self.spec.uid}~{self.revision}" if self.revision else self.spec.uid

    @property
    def has_begun(self) -> bool:
        """Returns whether it is known to have files."""
        return bool(self.attempts or self.staged)

    @property
    def inputs_due(self) -> bool:
        return bool(self.spec.inputs) and not self.staged

    def input_digests(self, spec: TaskSpec) -> list[tuple[InputFile, str | None]]:
        """Returns the files of one of its specs, each with the digest of what it has read; None if it wrote it."""
        seen = {each.path: each for each in self.end.files}
        found: list[tuple[InputFile, str | None]] = []
        for file in spec.files:
            look = seen.get(file.path)
            if look and look.digest is None and file.role == "named":
                found.append((file, None))
            else:  # The user may have accepted another version since.
                found.append(
                    (file, (look and look.submitted_ns == file.modified_ns and look.digest) or file.digest)
                )
        return found

    @property
    def cause(self) -> Cause | None:
        return self.end.cause

    @property
    def exit_code(self) -> int | None:
        return self.end.exit_code

    @property
    def usage(self) -> Usage | None:
        return self.end.usage

    @property
    def run_seconds(self) -> float | None:
        """Returns how long the last attempt of a task that has ended ran, without examining and staging its files."""
        if self.ended is None or self.started is None:
            return None
        ended = self.closed_attempts[-1].ended if len(self.closed_attempts) == self.attempts else self.ended
        return None if ended is None else max(0, ended - self.started - self.end.examined)

    @property
    def all_attempts(self) -> tuple[Attempt, ...]:
        """Returns its attempts in all jobs, from the first to the latest, which may still run."""
        if len(self.closed_attempts) == self.attempts:
            return self.closed_attempts
        return *self.closed_attempts, self._latest_attempt(self.state, self.ended, self.end)

    def close_attempt(self, state: State, time: float, end: AttemptEnd, excused: bool = False) -> None:
        """Ends the latest attempt and adds it to `closed_attempts`, unless it is there already.

        This has to come before a task that has run is made to wait or to be pending.
        """
        if len(self.closed_attempts) < self.attempts:
            self.closed_attempts += (self._latest_attempt(state, time, end, excused),)

    def _latest_attempt(
        self, state: State, ended: float | None, end: AttemptEnd, excused: bool = False
    ) -> Attempt:
        assert self.started is not None and self.layout is not None, "it has run"
        # A clock can step back, and a job's last sign of life can be older than its last start of a task.
        ended = None if ended is None else max(ended, self.started)
        return Attempt(
            self.attempts,
            self.job,
            self.spec_as_run.shape,
            self.layout,
            state,
            self.started,
            ended,
            end,
            excused,
        )

    def sandbox(self, shared: str) -> str:
        return normpath(join(shared, self.spec.sandbox or self.spec.uid))

    def directory(self, shared: str) -> str:
        """Returns where its command runs."""
        return normpath(join(shared, self.spec.workdir)) if self.spec.workdir else self.sandbox(shared)

    def created_files(self, shared: str) -> list[str]:
        directory = self.directory(shared)
        return [join(directory, name) for name in self.spec.creates]

    def stdout(self, shared: str, private_directory: str = "") -> str:
        return self._output_file(self.spec.stdout or f"{self.spec.uid}.out", shared, private_directory)

    def stderr(self, shared: str, private_directory: str = "") -> str:
        return self._output_file(self.spec.stderr or f"{self.spec.uid}.err", shared, private_directory)

    def _output_file(self, name: str, shared: str, private_directory: str) -> str:
        return join(
            private_directory if private_directory and "/" not in name else self.sandbox(shared), name
        )


class Replaced(NamedTuple):
    """Holds a task as it was when an edit had it start over, or took it out of the workflow."""

    number: int
    """Counted from 1 in the session."""
    time: float
    task: TaskState
    reason: str
