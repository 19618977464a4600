"""Says which variables a rank gets, however it is started: by the wrapper, by its worker, or in a pooled process.

Each of those finds out the facts in its own way, and takes their names from `rank_variables.py`.
"""

from launch_methods import mpich
from launch_methods.base import Site
from launch_methods.layout import Slot
from launch_methods.rank_variables import NAMES
from launch_methods.recipe import Recipe
from resource_configs.topology import Topology

OPENMP_BINDING = {"OMP_PLACES": "threads", "OMP_PROC_BIND": "spread"}
"""For a pinned rank with `openmp`. What it has inherited of these is unset, and what the task sets wins."""

DEFAULT_GPU_VARIABLE = "CUDA_VISIBLE_DEVICES"
# AMD's runtime applies these on top of its own variable, to the devices that are left.
RIVAL_VARIABLES = {
    "ROCR_VISIBLE_DEVICES": ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL")
}
LEVEL_ZERO_VARIABLE = "ZE_AFFINITY_MASK"
NO_LEVEL_ZERO_DEVICE = "9999"
"""Level Zero reads an empty mask as all devices, and passes over a number that no device has."""
GPU_SETTINGS = r".*_VISIBLE_DEVICES|ZE_.*|GPU_DEVICE_ORDINAL|CUDA_DEVICE_ORDER"
"""Matches the variables that decide which GPUs a rank sees. A task that sets one needs a script, which checks it."""


def variables(**facts: str) -> dict[str, str]:
    """Returns the variables that hold these facts, which are keys of `NAMES`."""
    return {name: value for fact, value in facts.items() for name in NAMES[fact]}


def export_line(**facts: str) -> str:
    """Returns the shell line that exports the variables for these facts, whose values are shell words."""
    return " ".join(["export", *(f"{name}={word}" for name, word in variables(**facts).items())])


def threads(recipe: Recipe, slot: Slot) -> int:
    return recipe.programs[slot.group].threads or len(slot.cpus)


def gpu_variable(recipe: Recipe, site: Site) -> str | None:
    """Returns the variable that selects GPUs, or None where the task's GPUs are left alone."""
    if recipe.gpu_visibility == "unmanaged":
        return None
    return site.settings.gpu_variable or DEFAULT_GPU_VARIABLE


def gpu_order(variable: str, node: Topology) -> dict[str, str]:
    """Returns the variables that decide what the numbers in the GPU variable mean."""
    if variable == "CUDA_VISIBLE_DEVICES":
        # Node-level ids follow the bus; CUDA's own order is fastest first.
        return {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
    if variable == LEVEL_ZERO_VARIABLE:
        # Level Zero counts tiles or cards by this setting, and sites' modules change it.
        tiles = any(gpu.id != gpu.device for gpu in node.gpus)
        return {
            "ZE_FLAT_DEVICE_HIERARCHY": "FLAT" if tiles else "COMPOSITE",
            "ZE_ENABLE_PCI_ID_DEVICE_ORDER": "1",
        }
    return {}


def without_gpus(variable: str | None) -> dict[str, str]:
    """Returns what a task needs besides, if none of its ranks has a GPU."""
    return mpich.WITHOUT_GPUS if variable == LEVEL_ZERO_VARIABLE else {}
