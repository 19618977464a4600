"""Finds out which launchers this host really has, and how they start workers. `choice.py` says when to ask."""

import dataclasses
import re
import shutil
import subprocess
from collections.abc import Collection, Iterable, Sequence
from math import ceil
from typing import NamedTuple

from msgspec.structs import replace

from ensemble.exceptions import Refused
from ensemble.model.shape import Shape
from launch_methods import mpirun
from launch_methods.base import Gres, LauncherCall, LaunchMethod, Settings, Site
from launch_methods.mpirun import Hydra, dialect
from launch_methods.registry import FORK, METHODS
from launch_methods.slurm_steps import slurm_workers
from resource_configs.errors import suggest

_MANY_LAUNCHES = 50
# Each stays as a process on the pilot's node. In a larger job a lost node takes a few others with it.
_MOST_WORKER_CALLS = 64


class Launcher(NamedTuple):
    method: LaunchMethod
    settings: Settings
    warning: str | None = None


def find(settings: Settings, shapes: Collection[Shape], local: bool) -> Launcher:
    """Returns the launcher for tasks of these shapes, as it is installed here. Raises `Refused` if it is not."""
    method = METHODS[settings.method]
    if is_put_off(settings, shapes, local):
        return Launcher(FORK if local else method, settings)
    program = settings.command or method.program
    if not shutil.which(program):
        if local and method.name == "mpirun" and not (settings.command or any(shape.mpi for shape in shapes)):
            return Launcher(
                FORK, settings, "There is no mpirun here, so ranks start without MPI between them."
            )
        raise Refused(
            f"tasks need the launcher '{program}', and it is not on PATH. Load its module (in `setup`, or "
            "before the run), or give its path as `launcher_command`, or choose another `launch_method`."
        )
    if method.name == "mpirun":
        if (detected := dialect(_version(program))) is None:
            raise Refused(
                f"'{program} --version' names neither Open MPI nor Hydra (MPICH, Intel MPI, MVAPICH). "
                "Set `launcher_command` to one of those, or choose another `launch_method`."
            )
        return Launcher(detected, settings)
    return _with_plugin(method, settings) if method.name == "srun" else Launcher(method, settings)


def is_put_off(settings: Settings, shapes: Collection[Shape], local: bool) -> bool:
    """Returns whether `find` does not look for the launcher, since none of these shapes needs it."""
    return not any(shape.launched for shape in shapes) and (
        local or settings.method in ("srun", "mpirun", "ibrun")
    )


def on_one_node(method: LaunchMethod, settings: Settings, shapes: Iterable[Shape]) -> Launcher | None:
    """Returns the mpirun with which workers start MPI tasks that fit their node, past the site's cap on launches."""
    if (wanted := settings.node_local_mpi) is False or method.single_node:
        return None
    own = own_settings(settings)
    if method.name == "mpirun" and not isinstance(wanted, str):
        return Launcher(mpirun.on_one_node(method), settings)
    if wanted:
        found = find(own, [Shape((), mpi=True)], local=False).method
        mismatch = (
            f"`mpi` is pmi2, as for MPICH, but `node_local_mpi` uses Open MPI's {shutil.which('mpirun')}. Under it "
            "every process of an MPICH program is rank 0 of 1; set `node_local_mpi` to that MPI's own mpiexec."
        )
        differs = wanted is True and settings.mpi == "pmi2" and not isinstance(found, Hydra)
        return Launcher(mpirun.on_one_node(found), own, mismatch if differs else None)
    # With the mpirun of another MPI every process could be rank 0 of 1. The plugin says which MPI it is.
    if method.name != "srun" or settings.options or sum(shape.launched for shape in shapes) < _MANY_LAUNCHES:
        return None
    detected = dialect(_version("mpirun"))
    if detected is None or settings.mpi != ("pmi2" if isinstance(detected, Hydra) else "pmix"):
        return None
    note = (
        f"MPI tasks that fit one node are started there by {shutil.which('mpirun')}, which spares Slurm a step for "
        "each. If the programs use another MPI, set `node_local_mpi` to its mpirun, or to false."
    )
    return Launcher(mpirun.on_one_node(detected), own, note)


def own_settings(settings: Settings) -> Settings:
    """Returns the settings for a node's own mpirun, without the options that were meant for another launcher."""
    command = settings.node_local_mpi if isinstance(settings.node_local_mpi, str) else None
    return replace(settings, method="mpirun", command=command, options=(), node_local_mpi=True)


def workers_call(
    method: LaunchMethod, site: Site, nodes: Sequence[str], command: Sequence[str], options: Sequence[str]
) -> LauncherCall | None:
    """Returns the call that starts a worker on each of `nodes`, or None where they would hold up tasks."""
    if site.batch_system == "slurm" and not method.picks_cores:
        call: LauncherCall | None = slurm_workers(site, command, nodes)
    else:
        call = method.workers(site, command, nodes)
    if call is None or call.argv[0] != (site.settings.command or method.program) or method.single_node:
        return call  # The options are those of the machine's own launcher.
    head = 2 if method.has_subcommands else 1
    return dataclasses.replace(call, argv=(*call.argv[:head], *options, *call.argv[head:]))


def worker_groups(method: LaunchMethod, site: Site) -> list[list[str]]:
    """Returns the job's nodes, divided among the calls that start their workers."""
    nodes = list(site.nodes)
    if site.batch_system != "slurm" and method.workers_end_together:
        size = ceil(len(nodes) / _MOST_WORKER_CALLS)
        return [nodes[first : first + size] for first in range(0, len(nodes), size)]
    # A Slurm step asks each of its nodes for the same GPUs.
    by_gres: dict[Gres, list[str]] = {}
    for node in nodes:
        by_gres.setdefault(site.gres.get(node, ()), []).append(node)
    return list(by_gres.values())


def check_plugin(plugin: str) -> None:
    from ensemble.batch.slurm import Slurm

    if (known := Slurm().mpi_plugins()) and plugin not in known:
        raise Refused(f"mpi: srun has no plugin '{plugin}'. {suggest(plugin, known)}")


def _with_plugin(method: LaunchMethod, settings: Settings) -> Launcher:
    """Returns srun with an MPI plugin that suits the MPI on PATH, unless the user or the site has chosen one.

    With the wrong plugin an MPICH program runs, and succeeds, with every process as rank 0 of 1.
    """
    from ensemble.batch.slurm import Slurm

    slurm = Slurm()
    if settings.mpi or any(option.startswith("--mpi") for option in settings.options) or slurm.default_mpi():
        return Launcher(method, settings)
    installed = dialect(_version("mpirun"))
    guess = None
    if installed:
        guess = "pmi2" if isinstance(installed, Hydra) else "pmix"
    if guess is None or guess not in slurm.mpi_plugins():
        warning = "srun has no MPI plugin by default here, so MPI ranks may not find each other."
        return Launcher(method, settings, f"{warning} Set `mpi`: pmix for Open MPI, pmi2 for MPICH.")
    mpi, other = ("MPICH", "pmix for Open MPI") if guess == "pmi2" else ("Open MPI", "pmi2 for MPICH")
    warning = (
        f"The resource description has no `mpi`, so srun gets --mpi={guess}, which suits the {mpi} on PATH. "
        f"It has to be {other}."
    )
    return Launcher(method, replace(settings, mpi=guess), warning)


def _version(program: str) -> str:
    try:
        done = subprocess.run(
            [program, "--version"], stdin=subprocess.DEVNULL, capture_output=True, timeout=60, check=False
        )
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return re.sub(r"\s+", " ", (done.stdout + done.stderr).decode(errors="replace"))
