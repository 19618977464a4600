"""Describes what a task runs, apart from where."""

from collections.abc import Iterable
from typing import Literal

from msgspec import Struct

ExecScope = Literal["rank", "task"]
GpuVisibility = Literal["rank", "node", "unmanaged"]


class Part(Struct, frozen=True, array_like=True):
    text: str
    literal: bool
    """Whether `$NAME` in the text is left alone."""


Word = str | tuple[Part, ...]
"""An argument or a variable's value. In a plain string, `$NAME` expands."""


class Program(Struct, frozen=True, omit_defaults=True, gc=False):
    """The command of one group of ranks."""

    executable: str
    """Shell text."""
    arguments: tuple[Word, ...] = ()
    environment: tuple[tuple[str, Word], ...] = ()
    """Set after the recipe's own."""
    threads: int = 1
    """The default of `OMP_NUM_THREADS`; 0 is one for each of the rank's CPUs."""


class ForRank(Struct, frozen=True):
    """An entry of `pre_exec` or `post_exec` that only one rank runs."""

    rank: int
    text: str


class Recipe(Struct, frozen=True, omit_defaults=True, gc=False):
    """Holds a task's programs, their environment, and the steps that run before and after them."""

    programs: tuple[Program, ...]
    environment: tuple[tuple[str, Word], ...] = ()
    pre_launch: tuple[str, ...] = ()
    pre_exec: tuple[str | ForRank, ...] = ()
    post_exec: tuple[str | ForRank, ...] = ()
    post_launch: tuple[str, ...] = ()
    exec_scope: ExecScope = "rank"
    openmp: bool = False
    gpu_visibility: GpuVisibility = "rank"
    prefix: str = ""
    """Shell text that goes before each program's command, and after its leading `NAME=value` words."""
    checkpoint_signal: str = ""
    """Without `SIG`. Each rank's command gets it `checkpoint_before` seconds ahead of `ENSEMBLE_DEADLINE`."""
    checkpoint_before: float = 120

    @property
    def needs_wrapper(self) -> bool:
        """Returns whether it has a field that only a shell script can carry out."""
        steps = self.pre_exec or self.post_exec or self.pre_launch or self.post_launch
        return bool(steps or self.prefix or self.checkpoint_signal)

    @property
    def commands(self) -> list[str]:
        """Returns each program's shell text, behind the prefix and without its arguments."""
        return [f"{self.prefix} {program.executable}".strip() for program in self.programs]


def texts_of(entries: Iterable[str | ForRank]) -> list[str]:
    """Returns the shell text of a step's entries, whichever ranks they are for."""
    return [entry.text if isinstance(entry, ForRank) else entry for entry in entries]
