"""The batch systems by name."""

from ensemble.batch.base import BatchSystem
from ensemble.batch.local import Local
from ensemble.batch.slurm import Slurm

SYSTEMS: dict[str, BatchSystem] = {system.name: system for system in (Local(), Slurm())}
