"""A node's hardware, from a made-up /sys to the topology that the scheduler gets."""

import pytest

from ensemble.batch.base import NodeGrant, NodeKind
from ensemble.client.job import localhost
from ensemble.launching import nodes
from ensemble.worker.probe import probe
from ensemble.workflow.resource import ResourceDescription
from resource_configs.topology import Topology, regular_cores


def machine(root, vendor):
    """Two sockets of two cores; a core's threads are n and n + 4. GPU 0 is on the second socket."""
    files = {"sys/devices/system/cpu/online": "0-7", "proc/meminfo": "MemTotal: 8192000 kB"}
    for cpu in range(8):
        files[f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"] = f"{cpu % 4},{cpu % 4 + 4}"
        files[f"sys/devices/system/cpu/cpu{cpu}/topology/physical_package_id"] = cpu % 4 // 2
    for number, (own, near, bus) in enumerate([("0-1,4-5", "2-3,6-7", 0x3B), ("2-3,6-7", "0-1,4-5", 0xC1)]):
        files[f"sys/devices/system/node/node{number}/cpulist"] = own
        files[f"sys/bus/pci/devices/0000:{bus:02x}:00.0/local_cpulist"] = near
        if vendor == "nvidia":
            files[f"proc/driver/nvidia/gpus/0000:{bus:02x}:00.0/information"] = f"Device Minor: \t {number}"
            files[f"dev/nvidia{number}"] = ""
        else:
            files["sys/class/kfd/kfd/topology/nodes/0/properties"] = "simd_count 0\nlocation_id 0"
            properties = f"simd_count 440\nlocation_id {bus << 8}\ndomain 0"
            files[f"sys/class/kfd/kfd/topology/nodes/{9 + number}/properties"] = properties
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return probe(root) | {"open_cpus": list(range(8))}


def describe(found, **wanted):
    return localhost.describe(ResourceDescription(resource="local.localhost", **wanted), found)


@pytest.mark.parametrize(
    ("vendor", "variable"), [("nvidia", "CUDA_VISIBLE_DEVICES"), ("amd", "ROCR_VISIBLE_DEVICES")]
)
def test_cores_domains_and_gpus_are_detected(tmp_path, vendor, variable):
    host = describe(machine(tmp_path, vendor))
    assert [(core.cpus, core.numa) for core in host.topology.cores] == [
        ((0, 4), 0),
        ((1, 5), 0),
        ((2, 6), 1),
        ((3, 7), 1),
    ]
    assert [(gpu.id, gpu.cores) for gpu in host.topology.gpus] == [(0, (2, 3)), (1, (0, 1))]
    assert (host.gpu_variable, host.topology.memory_mb, host.pin, host.warning) == (
        variable,
        8000,
        True,
        None,
    )


def test_cpus_and_gpus_are_honoured_exactly(tmp_path):
    found = machine(tmp_path, "nvidia")
    host = describe(found, cpus=5, gpus=1)
    assert (sorted(host.topology.usable_cpus), len(host.topology.gpus), host.pin) == (
        [0, 1, 2, 3, 4],
        1,
        True,
    )
    host = describe(found, cpus=9, gpus=3)
    assert (len(host.topology.usable_cpus), len(host.topology.gpus), host.pin) == (9, 3, False)
    assert "9 CPUs" in host.warning
    assert "3 GPUs" in host.warning


def test_the_callers_own_gpu_list_is_kept_to(tmp_path, monkeypatch):
    found = machine(tmp_path, "nvidia")
    for value, ids, numbering in [("1", [1], "node"), ("", [], "node"), ("GPU-5e1f", [0], "launcher")]:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", value)
        host = describe(found)
        assert ([gpu.id for gpu in host.topology.gpus], host.gpu_numbering) == (ids, numbering)


def test_slurms_grant_is_laid_on_the_real_node(tmp_path):
    seen = nodes.ProbedNode.of(machine(tmp_path, "nvidia"))
    part = nodes.granted(
        None, NodeGrant(NodeKind(2, 2, 2, 2, 7000), cores=(2, 3), gpus=(0,), memory_mb=900), seen, 1
    )
    assert (part.usable_cpus, [(gpu.id, gpu.cores) for gpu in part.gpus], part.memory_mb) == (
        (2, 3),
        [(0, (2, 3))],
        900,
    )


def test_slurm_is_believed_where_the_node_is_not_as_it_says(tmp_path):
    seen = nodes.ProbedNode.of(machine(tmp_path, "nvidia"))
    assert len(nodes.granted(None, NodeGrant(NodeKind(2, 8, 1, 0, 0)), seen, None).cores) == 16


def test_the_cores_that_a_flux_instance_numbers_from_0_are_not_taken_for_reserved_ones():
    node = Topology(regular_cores(1, 8, 1), reserved=(0, 4))
    parts = [nodes.granted(node, NodeGrant(cores=tuple(range(n))), None, None) for n in (1, 5, 8)]
    assert [part.usable_cpus for part in parts] == [(1,), (1, 2, 3, 5, 6), (1, 2, 3, 5, 6, 7)]


def alternating(root, sockets, open_cpus):
    """Eight cores whose ids go round four NUMA domains, which are on one socket or alternate between two."""
    files = {"cpu/online": "0-7"}
    for cpu in range(8):
        files[f"cpu/cpu{cpu}/topology/thread_siblings_list"] = cpu
        files[f"cpu/cpu{cpu}/topology/physical_package_id"] = cpu % sockets
        files[f"node/node{cpu % 4}/cpulist"] = f"{cpu % 4},{cpu % 4 + 4}"
    for name, text in files.items():
        path = root / "sys/devices/system" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{text}\n")
    return nodes.ProbedNode.of(probe(root) | {"open_cpus": list(open_cpus)})


@pytest.mark.parametrize(("sockets", "cpus"), [(1, (1, 5)), (2, (2, 6))])
@pytest.mark.parametrize("is_confined", [True, False])
def test_part_of_a_node_whose_ids_alternate_keeps_all_its_cores(tmp_path, sockets, cpus, is_confined):
    seen = alternating(tmp_path, sockets, cpus if is_confined else range(8))
    grant = NodeGrant(NodeKind(sockets, 8 // sockets, 1, 0, 0), cores=(2, 3))
    assert nodes.granted(None, grant, seen, None).usable_cpus == cpus


@pytest.mark.parametrize("is_described", [True, False])
def test_the_workers_own_cpus_count_and_not_the_grants_numbers(tmp_path, is_described):
    seen = alternating(tmp_path, 2, (3, 4))
    kind = NodeKind(2, 4, 1, 0, 0)
    described = nodes.nominal(kind) if is_described else None
    assert sorted(nodes.granted(described, NodeGrant(kind, cores=(0, 1)), seen, None).usable_cpus) == [3, 4]
