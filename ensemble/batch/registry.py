"""Lists the batch systems by name."""

from ensemble.batch.base import BatchSystem
from ensemble.batch.flux import Flux
from ensemble.batch.local import Local
from ensemble.batch.lsf import Lsf
from ensemble.batch.pbs import Pbs
from ensemble.batch.slurm import Slurm

SYSTEMS: dict[str, BatchSystem] = {system.name: system for system in (Local(), Slurm(), Lsf(), Pbs(), Flux())}
