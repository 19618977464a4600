"""Nodes whose CPU ids alternate, whose GPUs are near only some cores, and whose processors are Arm."""

from pathlib import Path

import pytest

from ensemble.batch.base import NodeGrant, NodeKind
from ensemble.launching import nodes
from ensemble.worker.probe import probe
from resource_configs.catalog import load_machine
from resource_configs.idlist import format_ids, parse_ids
from resource_configs.schema import NodeSpec
from tests.support.placements import cores_of, near, run
from tests.support.scheduler_audit import shape


def layout_on(topology, kind, tasks=1):
    """Each GPU's ranks as `CPUs:GPU`, in the order of the GPUs."""
    slots = sorted((rank.slot for rank in run(topology, kind, tasks=tasks)), key=lambda slot: slot.gpus)
    return " ".join(f"{format_ids(slot.cpus)}:{format_ids(slot.gpus)}" for slot in slots)


FRONTIERS_MAP = "48-55:0 56-63:1 16-23:2 24-31:3 0-7:4 8-15:5 32-39:6 40-47:7"
GRACE_HOPPER = "0-71:0 72-143:1 144-215:2 216-287:3"


@pytest.mark.parametrize("as_tasks", [False, True])
@pytest.mark.parametrize(
    ("name", "smt", "cores", "published"),
    [
        # Each from the site's own documentation, except where a comment says otherwise.
        ("cines.adastra", 1, 8, FRONTIERS_MAP),
        ("cines.adastra_mi300", 2, 24, "0-23,96-119:0 24-47,120-143:1 48-71,144-167:2 72-95,168-191:3"),
        ("ncsa.delta", 1, 16, "48-63:0 32-47:1 16-31:2 0-15:3"),
        ("ncsa.deltaai", 1, 72, GRACE_HOPPER),
        ("brics.isambard_ai", 1, 72, GRACE_HOPPER),
        ("jsc.jupiter", 1, 72, GRACE_HOPPER),
        ("tacc.vista", 1, 72, "0-71:0"),
        # `nvidia-smi topo` in the run wrapper of the ICON model.
        ("jsc.juwels_booster", 2, 6, "18-23,66-71:0 6-11,54-59:1 42-47,90-95:2 30-35,78-83:3"),
        # Users' layout for the whole node: each GPU's domain, and the one beside it.
        ("jsc.juwels_booster", 1, 12, "12-23:0 0-11:1 36-47:2 24-35:3"),
    ],
)
def test_a_rank_for_each_gpu_lies_as_published(name, smt, cores, published, as_tasks):
    topology = load_machine(name).topology(smt)
    gpus = len(topology.gpus)
    kind = shape(1 if as_tasks else gpus, cores=cores, gpus=1)
    assert layout_on(topology, kind, gpus if as_tasks else 1) == published


def test_setonix_has_its_ranks_where_the_sites_binding_helper_ran_them():
    ranks = run(load_machine("pawsey.setonix_gpu").topology(), shape(8, cores=8, gpus=1))
    cpus_of_gpu = {rank.slot.gpus[0]: rank.slot.cpus for rank in ranks}
    assert all(cpu in cpus_of_gpu[gpu] for gpu, cpu in enumerate([53, 59, 20, 26, 5, 8, 33, 43]))


# NCSA's tables of `nvidia-smi topo -m`.
DELTA_A100X8 = NodeSpec(
    sockets=2, cores_per_socket=64, numa_per_socket=4,
    gpu_cores=["48-63", "48-63", "16-31", "16-31", "112-127", "112-127", "80-95", "80-95"],
)  # fmt: skip
DELTA_H200X8 = NodeSpec(
    sockets=2, cores_per_socket=48, numa_per_socket=2, gpu_cores=4 * ["0-23"] + 4 * ["48-71"]
)


@pytest.mark.parametrize("as_tasks", [False, True])
@pytest.mark.parametrize(
    "topology",
    [load_machine("jsc.juwels_booster").topology(), DELTA_A100X8.topology(), DELTA_H200X8.topology()],
    ids=["juwels", "a100x8", "h200x8"],
)
def test_where_half_the_cores_are_near_no_gpu_ranks_take_the_near_ones_first(topology, as_tasks):
    gpus = len(topology.gpus)
    all_near = near(topology, range(gpus))
    for cores in range(1, len(topology.cores) // gpus + 1):
        ranks = run(
            topology, shape(1 if as_tasks else gpus, cores=cores, gpus=1), tasks=gpus if as_tasks else 1
        )
        for slot in (rank.slot for rank in ranks):
            own, wanted = cores_of(topology, slot.cpus), near(topology, slot.gpus)
            assert {core.socket for core in own} == {topology.cores[min(wanted)].socket}
            if gpus * cores <= len(all_near):
                assert {core.index for core in own} <= wanted


@pytest.mark.parametrize(("name", "count"), [("tacc.frontera", 56), ("tacc.stampede3", 48)])
def test_at_tacc_a_rank_keeps_to_the_even_or_to_the_odd_cpus(name, count):
    topology = load_machine(name).topology()
    halves = [rank.slot.cpus for rank in run(topology, shape(2, cores=count // 2))]
    assert halves == [tuple(range(0, count, 2)), tuple(range(1, count, 2))]
    for cores in range(1, count // 2):
        for rank in run(topology, shape(2 * (count // 2 // cores), cores=cores)):
            assert len({cpu % 2 for cpu in rank.slot.cpus}) == 1


def test_alternating_ids_with_two_threads_are_those_that_hwloc_records():
    """Its Intel-CascadeLake-2xXeon6230.xml."""
    cores = (
        NodeSpec(sockets=2, cores_per_socket=20, threads_per_core=2, cpu_numbering="alternating")
        .topology()
        .cores
    )
    assert [core.cpus for core in cores[:3]] == [(0, 40), (2, 42), (4, 44)]
    assert sum(1 << cpu for core in cores if core.socket == 0 for cpu in core.cpus) == int("5" * 20, 16)


def probed(root, packages, domains):
    """What a worker finds on a node that has these CPUs by package id and by NUMA id, one thread a core."""
    system = Path(root, "sys/devices/system")
    cpus = {cpu: package for package, listed in packages.items() for cpu in parse_ids(listed)}
    files = {"cpu/online": format_ids(cpus)}
    files |= {f"cpu/cpu{cpu}/topology/physical_package_id": package for cpu, package in cpus.items()}
    files |= {f"node/node{domain}/cpulist": listed for domain, listed in domains.items()}
    for name, text in files.items():
        (system / name).parent.mkdir(parents=True, exist_ok=True)
        (system / name).write_text(f"{text}\n")
    return nodes.ProbedNode.of(probe(Path(root)) | {"open_cpus": sorted(cpus)})


def domains_of(topology):
    numbers = dict.fromkeys(core.numa for core in topology.cores)
    return [[core.cpus for core in topology.cores if core.numa == number] for number in numbers]


def test_ids_that_alternate_between_the_domains_of_a_socket_too(tmp_path):
    seen = probed(
        tmp_path, {0: "0,2,4,6,8,10", 1: "1,3,5,7,9,11"}, {0: "0,4,8", 1: "1,5,9", 2: "2,6,10", 3: "3,7,11"}
    )
    described = NodeSpec(
        sockets=2, cores_per_socket=6, numa_per_socket=2, cpu_numbering="alternating"
    ).topology()
    assert [core.cpus for core in seen.topology.cores] == [core.cpus for core in described.cores]
    assert domains_of(seen.topology) == domains_of(described)


def test_an_arm_node_has_large_package_ids_and_numa_domains_without_cpus(tmp_path):
    blocks = ["0-71", "72-143", "144-215", "216-287"]
    packages = dict(zip((36, 2364, 4692, 7020), blocks, strict=True))
    seen = probed(tmp_path, packages, dict(enumerate([*blocks, *32 * [""]])))
    assert domains_of(seen.topology) == domains_of(load_machine("jsc.jupiter").topology())


def test_slurms_sockets_may_be_cache_regions(tmp_path):
    """With `l3cache_as_socket`, Slurm has eight sockets where Setonix has one, with four NUMA domains."""
    grant = NodeGrant(kind=NodeKind(8, 8, 1, 0, 256000))
    described = load_machine("pawsey.setonix_gpu").topology()
    seen = probed(tmp_path, {0: "0-63"}, {domain: f"{16 * domain}-{16 * domain + 15}" for domain in range(4)})
    assert domains_of(nodes.granted(described, grant, seen, 1)) == domains_of(described)
    assert domains_of(nodes.granted(None, grant, seen, 1)) == domains_of(described)
