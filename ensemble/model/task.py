"""Describes tasks, stages and pipelines as the pilot runs them.

Stored sessions hold these, so fields may only be added.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import accumulate, chain
from math import prod
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from ensemble.model.results import ResultRule
from ensemble.model.shape import Shape
from ensemble.model.sweep import Axis, WholeNumber, copier, mark
from launch_methods.recipe import Recipe

Base = Literal["task", "shared", "origin", "session", "sessions", "reference"]
"""What a relative path starts from. A `reference` is one to a task that no callback has made yet."""


class FilePlace(Struct, frozen=True, array_like=True):
    base: Base
    path: str


class Filling(Struct, frozen=True, array_like=True, gc=False):
    """Holds the values for a template's placeholders."""

    path: str
    """Where the user has the template. The transfer's source is the session's copy."""
    values: tuple[tuple[str, str], ...]


class Transfer(Struct, frozen=True, omit_defaults=True):
    """Describes one entry of a staging list."""

    action: Literal["copy", "link", "move"]
    source: FilePlace
    target: FilePlace
    named: bool = False
    """Whether the target is the copy itself. Otherwise a directory that is there receives it."""
    otherwise: FilePlace | None = None
    """Taken if there is no `source`."""
    filling: Filling | None = None


class PythonCall(Struct, frozen=True, array_like=True, gc=False):
    """Holds a Python function with its arguments, as `ensemble.functions` packs them."""

    context: str
    function: str
    arguments: str
    in_sandbox: bool = False
    """Otherwise it runs in its script's directory."""
    as_ranks: bool = False
    """Whether even a single rank is treated as one of several: its script has asked for `ranks`."""
    code: str = ""
    """A digest of what the function does. Unlike `function`, it is the same in each process, and after a comment."""
    given: str = ""
    """Such a digest of its `arguments`. Format 1 and an `Executor`'s calls have neither."""


class Dependency(Struct, frozen=True, omit_defaults=True, gc=False):
    """Names a group of tasks that have to end before a task starts. See `model/graph.py`."""

    group: str
    written: str
    """The pattern or the reference, with its placeholders filled. It is only for people."""
    implied: bool = False
    """Whether it follows from a reference to those tasks' files or results, and is not in `after`."""
    passed: bool = False
    """Whether their futures are among the task's arguments, so that it has to be given their results."""


class RunningLimit(Struct, frozen=True, array_like=True, gc=False):
    """Says how many of the tasks that have an equal limit may run at once."""

    entry: str
    """Tells the entries of a workflow apart, whatever their order."""
    most: int


FileRole = Literal["upload", "template", "shared_data", "executable", "depends_on_files", "read", "named"]
"""Why a file is an input. The last two are paths with `{{here}}`; of a `named` one the task may also be the writer."""


class InputFile(Struct, frozen=True, array_like=True, gc=False):
    """Holds what a file that a task reads was like when the task was submitted."""

    path: str
    """Absolute, or from the user's side."""
    digest: str
    """Empty if there was no such file."""
    role: FileRole = "upload"
    modified_ns: int = 0
    """Only for a file that is there and `is_watched`."""

    @property
    def is_watched(self) -> bool:
        """Returns whether the task's node looks at it, since this task or an earlier one may write it."""
        return bool(self.modified_ns) or not self.digest


Values = tuple[tuple[str, str], ...]
"""The names and values that sweeps have given to one copy."""


class TaskSpec(Struct, frozen=True, omit_defaults=True, gc=False):
    """Describes one task in full: its resources (`shape`), its commands (`recipe`), its files and its limits."""

    uid: str
    shape: Shape
    recipe: Recipe
    name: str = ""
    sandbox: str = ""
    stdout: str = ""
    stderr: str = ""
    fatal: bool = False
    """Whether its failure ends the whole run."""
    logged: bool = False
    """Whether it has no directory of its own, and its output goes to its node's log."""
    retries: int = 0
    retry_pause: float = 1
    timeout: float = 0
    stall_timeout: float = 0
    duration: float = 0
    """All in seconds; 0 is none."""
    inputs: tuple[Transfer, ...] = ()
    outputs: tuple[Transfer, ...] = ()
    stage_on_error: bool = False
    colocate: str = ""
    """The uid of the task whose nodes it wants, or a label that it shares with others."""
    colocate_strictly: bool = False
    """Whether `colocate` has to name a task. Only the client uses this."""
    exclusive: bool = False
    annotations: tuple[tuple[str, ...], ...] = ()
    """Its inputs, outputs and producers, for the provenance graph."""
    python_env: str = ""
    call: PythonCall | None = None
    after: tuple[Dependency, ...] = ()
    at_least: int | None = None
    """How many of the tasks that it comes after have to be done. None leaves that to `on_failure`."""
    values: Values = ()
    """Those of its pipeline's sweep first, and then its own, each in the order in which they are written."""
    other_columns: Values = ()
    """The cells of its own sweep's CSV rows that no placeholder uses. They are only for the table of results."""
    metadata: str = ""
    """A JSON object, or empty. It too is only for that table."""
    workdir: str = ""
    """Where its command runs, if not in its sandbox: absolute, or from the shared directory."""
    creates: tuple[str, ...] = ()
    """Absolute, or from where its command runs."""
    results: tuple[ResultRule, ...] = ()
    files: tuple[InputFile, ...] = ()
    """Its inputs. Compiling lists those that only the description shows, and `client/inputs` completes them."""
    limit: RunningLimit | None = None
    retry_memory: float = 0
    """What its memory is multiplied by after it has run out of it; 0 is none."""
    written_shape: Shape | None = None
    """Only once `retry_memory` has changed `shape`."""
    pool: str = ""
    """Empty for any pool that it fits."""


class Sweep(Struct, frozen=True, omit_defaults=True, dict=True):
    """Stands for the copies of one entry, which differ only in the texts that have marks. See `model/sweep.py`.

    Without axes it stands for just its model. The model's `after`, `limit`, `pool` and `colocate` have no marks.
    """

    model: TaskSpec
    """It has the first copy's uid, which ends in a number. The others count on from it."""
    axes: tuple[Axis, ...] = ()
    file_times: tuple[tuple[int, int], ...] = ()
    """Where copies differ in a file's `modified_ns`: its index in `files`, and the column that has the times."""

    @cached_property
    def size(self) -> int:
        return prod(len(axis[0]) for axis in self.axes)

    @cached_property
    def numbering(self) -> tuple[str, int, int]:
        """Returns what its uids begin with, the first one's number, and its digits. Only for a sweep with axes."""
        prefix = self.model.uid.rstrip("0123456789")
        digits = self.model.uid[len(prefix) :]
        return prefix, int(digits), len(digits)

    def uid(self, position: int) -> str:
        if not position:
            return self.model.uid
        prefix, first, digits = self.numbering
        return prefix + str(first + position).zfill(digits)

    def uids(self) -> list[str]:
        prefix, first, digits = self.numbering
        return [prefix + str(number).zfill(digits) for number in range(first, first + self.size)]

    def copy(self, position: int) -> TaskSpec:
        return self._copier(position) if self.axes else self.model

    def copies(self) -> Iterator[TaskSpec]:
        return map(self._copier, range(self.size)) if self.axes else iter((self.model,))

    @cached_property
    def _copier(self) -> Callable[[int], TaskSpec]:
        files = list(self.model.files)
        for index, column in self.file_times:
            files[index] = replace(files[index], modified_ns=WholeNumber(column))
        model = replace(self.model, uid=mark(sum(map(len, self.axes))), files=tuple(files))
        return copier(model, self.axes, self.numbering)


class SweptTasks(Struct, frozen=True, dict=True):
    """Lists the tasks of a stage that has sweeps. Each is made when it is asked for, so a walk is right but slow."""

    sweeps: tuple[Sweep, ...]

    def __len__(self) -> int:
        return self._starts[-1]

    def __iter__(self) -> Iterator[TaskSpec]:
        return chain.from_iterable(sweep.copies() for sweep in self.sweeps)

    def __getitem__(self, position: int) -> TaskSpec:
        position = range(len(self))[position]
        at = bisect_right(self._starts, position) - 1
        return self.sweeps[at].copy(position - self._starts[at])

    @cached_property
    def _starts(self) -> list[int]:
        return [0, *accumulate(sweep.size for sweep in self.sweeps)]


class StageSpec(Struct, frozen=True, omit_defaults=True):
    uid: str
    tasks: tuple[TaskSpec, ...] | SweptTasks
    name: str = ""
    callback: bool = False
    by_line: bool = False
    """Whether its tasks are the lines of a file. Their names have the lines' numbers, and so are not in their keys."""


class PipelineSpec(Struct, frozen=True, omit_defaults=True):
    uid: str
    stages: tuple[StageSpec, ...]
    name: str = ""
    services: bool = False
    """Whether its one stage holds the services, which run from the start to the end of the allocation."""
    values: Values = ()
    other_columns: Values = ()
    submitted: bool = False
    """Whether `ensemble submit` has added it, so that it is in no workflow's file and no edit removes it."""
    batch: int = 0
    """Which `run()` of its script has brought it, counted from 1. It is 0 for a file's, and in format 1."""

    @property
    def is_written(self) -> bool:
        """Returns whether it is one of the pipelines that the workflow's file or script has."""
        return not (self.services or self.submitted)
