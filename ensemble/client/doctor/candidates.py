"""The changes to a machine file that are worth a try in the job, for each kind of trouble."""

import re
from typing import get_args

from ensemble.client.doctor.mends import Change, replacing
from resource_configs.own_options import IN_CALLS, concerned
from resource_configs.schema import Machine
from resource_configs.topology import GpuNumbering

# A launch still has the planned ranks on the planned nodes without these. The likeliest to be refused are first.
_OPTIONAL = (
    "--mem", "--gres", "--network", "--no-vni", "--cpu-bind", "--no-kill", "--no-abort-on-failure", "--export",
    "--wait", "--job-name", "--mpi", "--overlap", "--bind-to", "-o mpibind",
)  # fmt: skip
_NO_NETWORK_ID = re.compile(r"interconnect|switch resources|\bVNIs?\b", re.IGNORECASE)
_ABOUT_GPUS = re.compile(r"gpu|gres", re.IGNORECASE)


class Candidates:
    """For one machine, whose nodes give the job `gpus` GPUs each."""

    def __init__(self, machine: Machine, gpus: int, sees_devices: bool) -> None:
        self._sees_devices = sees_devices
        self._machine, self._launch, self._gpus = machine, machine.launch, gpus
        self._is_slurm = machine.batch.system == "slurm"
        added = {*IN_CALLS[machine.launch.method], *(IN_CALLS["srun"] if self._is_slurm else ())}
        self._names = [name for name in _OPTIONAL if name in added]

    def launch_suspects(self, words: str) -> list[Change]:
        """Returns the changes that a launcher's `words` point to."""
        named = self._without(list(concerned(words, self._names, self._names)))
        return [*self._network(), *named] if _NO_NETWORK_ID.search(words) else named

    def launch(self) -> list[Change]:
        own: list[Change] = [
            {"launch": {key: []}} for key in ("options", "worker_options") if getattr(self._launch, key)
        ]
        return [
            *self._restored("--overlap", "--overlap"),
            *own,
            *self._without(self._names),
            *self._network(),
        ]

    def gpus(self) -> list[Change]:
        if not self._gpus:
            return []
        changes = self._restored("--gres", "--gres={value}")
        for key in ("options", "worker_options"):
            options = getattr(self._launch, key)
            if (others := [option for option in options if not _ABOUT_GPUS.search(option)]) != options:
                changes.append({"launch": {key: others}})
        numberings = [each for each in get_args(GpuNumbering) if each != self._machine.gpus.numbering]
        changes += self._without(["--gres"]) if self._is_slurm else []
        # Only the devices can show that another numbering is right.
        return [*changes, *({"gpus": {"numbering": each}} for each in numberings if self._sees_devices)]

    def interpreter(self) -> list[Change]:
        """A module that `setup` loads may point Python at the files of another."""
        return [{"setup": [*self._machine.setup, f"unset {name}"]} for name in ("PYTHONHOME", "PYTHONPATH")]

    def mpi(self, plugins: list[str]) -> list[Change]:
        usual = [plugin for plugin in ("pmix", "pmi2", "cray_shasta") if plugin in plugins]
        return [{"launch": {"mpi": plugin}} for plugin in usual if self._launch.method == "srun"]

    def _network(self) -> list[Change]:
        slingshot: list[Change] = [] if self._machine.network == "slingshot" else [{"network": "slingshot"}]
        return [*slingshot, *({"launch": {"max_multi_node": most}} for most in (3, 2, 1))]

    def _without(self, names: list[str]) -> list[Change]:
        """Returns for each option first what would do its work in another way, and then its removal."""
        other_ways = {"--gres": [f"--gpus-per-node={self._gpus}"] if self._gpus else []}
        return [
            replacing("launch", name, text) for name in names for text in (*other_ways.get(name, ()), None)
        ]

    def _restored(self, name: str, text: str) -> list[Change]:
        """Returns the change that undoes the machine file's own replacement of an option, if it has one."""
        return [replacing("launch", name, text)] if name in self._launch.replace_options else []
