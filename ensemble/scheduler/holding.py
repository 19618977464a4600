"""Works out from a task's layout what it holds of a node, for readers of the journal."""

from functools import lru_cache

from ensemble.model.shape import WHOLE_GPU, Shape
from ensemble.scheduler.node import Free, Hardware, bits
from launch_methods.layout import Slot


@lru_cache(maxsize=16384)
def held_by(shape: Shape, slots: tuple[Slot, ...], hardware: Hardware, share_cores: bool) -> Free:
    """Returns what the ranks of a task that are in these slots hold of their node."""
    # A task may have been repaired since it ran.
    last = len(shape.groups) - 1
    shares = dict.fromkeys((gpu.id for gpu in hardware.gpus), 0)
    cpus = memory_mb = scratch_mb = 0
    for slot in slots:
        rank = shape.groups[min(slot.group, last)]
        cpus |= bits(slot.cpus)
        memory_mb += rank.memory_mb if hardware.memory_mb else 0
        scratch_mb += rank.scratch_mb if hardware.scratch_mb else 0
        for gpu in shares.keys() & slot.gpus:
            shares[gpu] = min(WHOLE_GPU, shares[gpu] + (rank.gpus or WHOLE_GPU))
    # A launcher may have chosen CPUs outside the job's.
    held = cpus & hardware.empty.cpus if share_cores else hardware.with_siblings(cpus)
    return Free(hardware, held, tuple(shares.values()), memory_mb, scratch_mb)
