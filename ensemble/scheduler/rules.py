"""Defines the limits that a run, its site and its launcher set on where and when tasks start."""

from typing import NamedTuple

from ensemble.model.shape import Shape


class Rules(NamedTuple):
    """Says what the run and its launcher allow."""

    share_cores: bool = False
    single_node: bool = False
    ordered_nodes: bool = False
    """Whether ranks must follow the order of the job's nodes."""
    uniform_nodes: bool = False
    """Whether all of a task's nodes but the last need the same number of ranks."""
    max_launches: int = 0
    """The most running tasks that went through the launcher; 0 is no limit."""
    max_launches_per_node: int = 0
    """The same, for the tasks that have a rank on any one node."""
    launch_all: bool = False
    """Whether tasks of one rank go through the launcher too."""
    node_local_mpi: bool = False
    """Whether tasks that fit one node do not."""
    max_multi_node: int = 0
    """The most launched tasks that span several nodes and have a rank on any one of them."""
    consecutive_nodes: bool = False
    """Whether a task's nodes must follow each other in the job, with equal numbers of ranks between the ends."""

    def launches(self, shape: Shape) -> bool:
        return self.launch_all or (shape.launched and not shape.on_one_node)
