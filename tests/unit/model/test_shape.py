"""What a shape takes."""

import pytest
from msgspec.structs import replace

from ensemble.model.shape import WHOLE_GPU, RankShape, Shape
from resource_configs.topology import Topology, regular_cores

MIXED = Shape(
    (
        RankShape(2, cores=3, gpus=2 * WHOLE_GPU, memory_mb=100),
        RankShape(5, threads=3, gpus=WHOLE_GPU * 2 // 5, scratch_mb=10),
    ),
    ranks_per_node=3,
)


def test_the_sums_over_all_ranks():
    assert (MIXED.cpus, MIXED.gpus, MIXED.memory_mb, MIXED.scratch_mb) == (21, 6 * WHOLE_GPU, 200, 50)
    assert (MIXED.devices, MIXED.spread) == (4 + 3, 3)


@pytest.mark.parametrize(("share_cores", "cores"), [(True, 6 + 7.5), (False, 6 + 10)])
def test_threads_take_whole_cores_unless_they_may_share(share_cores, cores):
    node = Topology(regular_cores(1, 4, 2))
    assert MIXED.nodes_worth(node, share_cores) == (cores / 4, 0, 0)
    assert MIXED.nodes_worth(replace(node, memory_mb=400), share_cores).memory == 0.5
