"""Lists the launch methods by name."""

from collections.abc import Iterator, Mapping
from functools import cache
from importlib import import_module

from launch_methods.base import LaunchMethod

_CLASSES = {
    "fork": ("fork", "Fork"),
    "srun": ("srun", "Srun"),
    # Which dialect `mpirun` speaks is known only where it runs: see `mpirun.dialect`.
    "mpirun": ("mpirun", "OpenMpi"),
    "jsrun": ("jsrun", "Jsrun"),
    "jsrun_flags": ("jsrun", "JsrunFlags"),
    "pals": ("pals", "Pals"),
    "flux": ("flux", "FluxRun"),
    "prun": ("prun", "Prun"),
    "ibrun": ("ibrun", "Ibrun"),
}
"""The module and the class of each."""


@cache
def _load(name: str) -> LaunchMethod:
    module, class_name = _CLASSES[name]
    method: LaunchMethod = getattr(import_module(f"launch_methods.{module}"), class_name)()
    return method


class _Methods(Mapping[str, LaunchMethod]):
    """Imports a launch method when it is first asked for. Most processes need only one."""

    def __getitem__(self, name: str) -> LaunchMethod:
        return _load(name)

    def __iter__(self) -> Iterator[str]:
        return iter(_CLASSES)

    def __len__(self) -> int:
        return len(_CLASSES)


METHODS: Mapping[str, LaunchMethod] = _Methods()
FORK = METHODS["fork"]
