"""Holds what the user has said about a run, however it was said: in a file, a script or a command."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ensemble.exceptions import Refused
from ensemble.session.config import IDLE_TIMEOUT, NO_IDLE_TIMEOUT, OnFailure
from ensemble.workflow.compile import Workflow
from ensemble.workflow.fields import to_seconds
from ensemble.workflow.overrides import Overrides
from ensemble.workflow.resource import ResourceDescription


@dataclass(frozen=True)
class Source:
    """Holds the text that a workflow was read from, for the record."""

    file: Path | None = None
    text: str | None = field(default=None, repr=False)
    is_command: bool = True
    """Whether `ensemble` has read it. Otherwise it is the script that this process runs."""
    secrets: Collection[str] = field(default=(), repr=False)
    """Passwords that it is known to hold."""


@dataclass(frozen=True)
class RunRequest:
    """Holds all that the user has said about one run."""

    name: str
    workflow: Workflow
    resource: ResourceDescription
    origin: Path
    on_failure: OnFailure
    resource_place: str
    """Where the resource description is, as the start of a message."""
    pool_places: Mapping[str, str] = field(default_factory=dict)
    budget_place: str = ""
    """Likewise for each pool and for `max_node_hours`, where they are somewhere else."""
    max_allocations: int = 0
    """0 where the user has left it to the default."""
    max_failures: int = 0
    idle_seconds: float = 0
    sid: str = ""
    incremental: bool = False
    warnings: Sequence[str] = ()
    source: Source = field(default_factory=Source)
    idle_timeout: float = IDLE_TIMEOUT
    """How long the job would wait if it were kept open."""
    keeps_open: bool = False
    adaptive: bool = False
    """Whether its session has shown before that a script may add tasks."""
    options: tuple[str, ...] = ()
    """The names of the options that have overridden the workflow."""

    def kept_open(self, idle_timeout: str | None) -> "RunRequest":
        """Returns the request for a job that waits for further work, for as long as the option or the file says."""
        try:
            seconds = self.idle_timeout if idle_timeout is None else to_seconds(idle_timeout)
        except ValueError as error:
            raise Refused(f"--idle-timeout: {error}.") from None
        return dataclasses.replace(
            self, keeps_open=True, idle_timeout=seconds, idle_seconds=seconds or NO_IDLE_TIMEOUT
        )

    @property
    def title(self) -> str:
        """Returns the name that its session gets. A script that has no file is called `-` or `-c`."""
        return self.name if self.name.strip("-.") and self.name != "-c" else "ensemble"

    def overridden(self, overrides: Overrides) -> "RunRequest":
        """Returns the request with the command line's options applied to its resource."""
        if not overrides.resource:
            return self
        keys, warnings = overrides.over(self.resource.model_dump(exclude_defaults=True))
        return dataclasses.replace(
            self,
            resource=ResourceDescription.model_validate(keys),
            resource_place=overrides.place(self.resource_place.removesuffix(": ")),
            pool_places={
                name: overrides.place(at.removesuffix(": ")) for name, at in self.pool_places.items()
            },
            warnings=[*self.warnings, *warnings],
            options=tuple(dict.fromkeys([*self.options, *overrides.names])),
        )
