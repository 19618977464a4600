"""Chooses a job's launchers, and the scheduler's rules that follow from them.

That is done in steps, each with more to go on:

- `assumed_rules` goes by the settings alone, to size and check a job before the queue;
- `EarlyCheck` refuses before the queue what this host shows to be missing;
- `predicted` asks the launchers of this host where they stand for the job's, for a plan;
- `find` and `settled` are the pilot's, after `setup`, and they count.
"""

import contextlib
from collections.abc import Collection
from typing import NamedTuple

from ensemble.exceptions import Refused
from ensemble.launching import launchers
from ensemble.launching.launchers import Launcher
from ensemble.model.job import Limits
from ensemble.model.shape import RankShape, Shape
from ensemble.scheduler.rules import Rules
from ensemble.session.config import Config
from launch_methods.base import LaunchMethod, Settings, Site
from launch_methods.registry import METHODS
from resource_configs.topology import Topology, regular_cores


class Choice(NamedTuple):
    """Holds the launchers of a job, and the rules by which its tasks are placed."""

    launcher: Launcher
    on_one_node: Launcher | None
    """The mpirun with which workers start the MPI tasks that fit their node, if they do."""
    rules: Rules


def assumed_rules(
    method: LaunchMethod, settings: Settings, system: str, share_cores: bool, limits: Limits
) -> Rules:
    """Returns the rules that a job is expected to have, without asking any launcher."""
    site = Site(settings, {"node1": Topology(regular_cores(1, 1, 1))}, "/", "/", system)
    local = system == "local"
    on_nodes = not local and launchers.workers_call(method, site, ["node1"], ("",), ()) is not None
    # Where node-local MPI is not asked for, the pilot may still find that it can use it.
    wanted = method.name == "mpirun" if settings.node_local_mpi is None else bool(settings.node_local_mpi)
    node_local_mpi = on_nodes and wanted and not method.single_node
    return _rules(method, share_cores, limits, local or on_nodes, node_local_mpi)


class EarlyCheck:
    """Looks for a job's launcher before the queue, if this host shows what the pilot will see."""

    def __init__(self, settings: Settings, local: bool, is_submitted: bool, has_setup: bool) -> None:
        self._settings, self._local = settings, local
        # `setup` may be what puts the launcher on PATH, and a login node need not have the job's.
        self.sees_the_job = not (is_submitted or has_setup)
        """Whether this process has the environment that the pilot will have."""
        self._found: set[bool] = set()
        """The values of `Shape.mpi` for which a launcher has been found."""

    def method(self, shapes: Collection[Shape], on_the_machine: bool) -> LaunchMethod:
        """Returns the launch method for these shapes. Raises `Refused` if it, or srun's plugin, is missing."""
        settings, method = self._settings, METHODS[self._settings.method]
        if self.sees_the_job:
            method = launchers.find(settings, shapes, self._local).method
        if on_the_machine and method.name == "srun" and settings.mpi:
            launchers.check_plugin(settings.mpi)
        return method

    def problem(self, shape: Shape) -> str | None:
        """Returns why a task of this shape would find no launcher, if that can be seen."""
        if self.sees_the_job and shape.launched and shape.mpi not in self._found:
            try:
                launchers.find(self._settings, [shape], self._local)
            except Refused as error:
                return str(error)
            self._found.add(shape.mpi)
        return None


def predicted(
    config: Config, method: LaunchMethod, assumed: Rules, shapes: Collection[Shape]
) -> tuple[Choice, bool]:
    """Returns what the pilot will probably choose for tasks of these shapes, and whether a launcher was asked."""
    local = config.job.system == "local"
    found = None
    # Where Slurm has described the nodes this is the cluster, so the launcher can be asked as the pilot will.
    if (local or config.topology is None) and not config.job.setup:
        with contextlib.suppress(Refused):  # A login node need not have the job's launcher.
            found = launchers.find(config.launch, set(shapes), local)
    launcher, has_workers = found or Launcher(method, config.launch), not assumed.launch_all
    on_one_node = None
    if has_workers and not local and (found or assumed.node_local_mpi):
        try:
            on_one_node = launchers.on_one_node(launcher.method, launcher.settings, shapes)
        except Refused:  # Only the job need have that mpirun.
            own = launchers.own_settings(launcher.settings)
            on_one_node = launchers.on_one_node(METHODS["mpirun"], own, ())
    return _choice(config, launcher, on_one_node, has_workers), found is not None


def find(config: Config, shapes: Collection[Shape]) -> Launcher:
    """Returns the launcher of a job that has started. Raises `Refused` if these shapes need one that is missing."""
    local = config.job.system == "local"
    if config.expects_tasks:  # One of several ranks may be among them.
        with contextlib.suppress(Refused):
            return launchers.find(config.launch, [*shapes, Shape((RankShape(2),))], local)
    return launchers.find(config.launch, shapes, local)


def settled(config: Config, launcher: Launcher, workers_on_nodes: bool, shapes: Collection[Shape]) -> Choice:
    """Returns the choice of a job whose workers have been started. `shapes` has one for each task that is left."""
    on_one_node = None
    if workers_on_nodes:
        on_one_node = launchers.on_one_node(launcher.method, launcher.settings, shapes)
    return _choice(config, launcher, on_one_node, workers_on_nodes or config.job.system == "local")


def _choice(config: Config, launcher: Launcher, on_one_node: Launcher | None, has_workers: bool) -> Choice:
    rules = _rules(launcher.method, config.share_cores, config.limits, has_workers, on_one_node is not None)
    return Choice(launcher, on_one_node, rules)


def _rules(
    method: LaunchMethod, share_cores: bool, limits: Limits, has_workers: bool, node_local_mpi: bool
) -> Rules:
    """Returns the rules for a launcher and a site's limits. Without workers, every task goes through the launcher."""
    return Rules(
        share_cores,
        method.single_node,
        method.ordered_nodes,
        method.uniform_nodes,
        max_launches=limits.concurrent,
        max_launches_per_node=limits.per_node,
        max_multi_node=limits.multi_node,
        consecutive_nodes=method.consecutive_nodes,
        launch_all=not has_workers,
        node_local_mpi=node_local_mpi,
    )
