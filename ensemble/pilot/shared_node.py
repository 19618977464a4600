"""Finds a job's part of a shared node where the batch system does not list it, as PBS and LSF do not."""

from collections.abc import Mapping
from typing import NamedTuple

from msgspec.structs import replace

from ensemble.batch.base import NodeGrant
from ensemble.launching.nodes import GPU_VARIABLES, ProbedNode, listed_gpus
from ensemble.model.job import NodePart
from ensemble.pilot.core.events import Noticed
from ensemble.text import count
from launch_methods.base import Settings
from launch_methods.environment import DEFAULT_GPU_VARIABLE
from resource_configs.topology import Topology


class OwnPart(NamedTuple):
    grant: NodeGrant
    settings: Settings
    notices: list[Noticed]


def own_part(
    part: NodePart, node: Topology, settings: Settings, seen: ProbedNode, variables: Mapping[str, str]
) -> OwnPart:
    """Returns the job's part of the one node that it has, by what the pilot's own process is confined to."""
    notices = []
    confined = (
        node.with_cpus(seen.open_cpus).usable_cores if len(seen.topology.cores) == len(node.cores) else ()
    )
    # A site may count a core for each CPU that was asked for. Any more cores are other jobs' too.
    if 0 < len(confined) <= part.cpus:
        cores = confined
    else:
        cores, settings = node.usable_cores[: part.cores], replace(settings, pin=False)
        message = (
            f"The batch system does not say which cores of the shared node are this job's, so tasks keep to "
            f"{count(part.cores, 'core')} by count, unpinned."
        )
        notices.append(Noticed("unpinned", message))
    variable = settings.gpu_variable or GPU_VARIABLES.get(seen.vendor or "") or DEFAULT_GPU_VARIABLE
    gpus = min(part.gpus, len(listed_gpus(variables.get(variable, ""))))
    if gpus < part.gpus:
        message = (
            f"The job has asked for {count(part.gpus, 'GPU')}, and its {variable} lists {gpus or 'none'}. Tasks get "
            "only those, since the node's others may be other jobs'. Take whole nodes if the site sets no such list."
        )
        notices.append(Noticed("fewer gpus", message))
    # The list's entries are what ranks get, so it does not matter which of the node's GPUs stand for them.
    grant = NodeGrant(cores=tuple(core.index for core in cores), gpus=tuple(range(gpus)))
    return OwnPart(grant, replace(settings, gpu_numbering="launcher"), notices)
