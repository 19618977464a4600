"""Lists the batch systems by name."""

import os
from collections.abc import Iterator, Mapping
from functools import cache
from importlib import import_module

from ensemble.batch.base import BatchSystem

_CLASSES = {"local": "Local", "slurm": "Slurm", "lsf": "Lsf", "pbs": "Pbs", "flux": "Flux"}
"""Each is in the module of its name."""
_JOB_VARIABLES = {"slurm": "SLURM_JOB_ID", "lsf": "LSB_JOBID", "pbs": "PBS_JOBID", "flux": "FLUX_URI"}


@cache
def _load(name: str) -> BatchSystem:
    class_name = _CLASSES[name]
    system: BatchSystem = getattr(import_module(f"ensemble.batch.{name}"), class_name)()
    return system


class _Systems(Mapping[str, BatchSystem]):
    """Imports a batch system when it is first asked for. Most processes need only one."""

    def __getitem__(self, name: str) -> BatchSystem:
        return _load(name)

    def __iter__(self) -> Iterator[str]:
        return iter(_CLASSES)

    def __len__(self) -> int:
        return len(_CLASSES)


SYSTEMS: Mapping[str, BatchSystem] = _Systems()


def with_job_variables() -> list[BatchSystem]:
    """Returns the systems that may have a `current_job`, to judge by the environment."""
    return [SYSTEMS[name] for name, variable in _JOB_VARIABLES.items() if variable in os.environ]
