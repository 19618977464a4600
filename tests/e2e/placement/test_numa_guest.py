"""Ranks are really pinned where the plan says, on a kernel that has sockets, NUMA nodes and SMT.

An emulated machine provides those. It takes minutes, so this runs only where NUMA_GUEST_DIR names a directory
for its files. The runs are made in one boot, and the tests read what they have left.
"""

import json
import os
import shlex
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.support import product, testbed
from tests.support.needs import need

GUEST_SECONDS = 1500
pytestmark = [
    pytest.mark.skipif(
        not os.environ.get("NUMA_GUEST_DIR"), reason="boots QEMU; set NUMA_GUEST_DIR to a directory to run it"
    ),
    pytest.mark.timeout(GUEST_SECONDS + 60),
]

MACHINE = """\
extends: generic.slurm
node: {sockets: 2, cores_per_socket: 4, threads_per_core: 2, numa_per_socket: 2, cpu_numbering: adjacent}
"""
# The mask is that of a child, as the kernel gives it.
WHERE = """\
#!/bin/sh
echo "$(uname -n) $(grep Cpus_allowed: /proc/self/status | cut -f 2)" >"$1/$2.$ENSEMBLE_RANK"
"""


class Run(NamedTuple):
    resource: str
    nodes: int
    smt: int

    @property
    def name(self):
        return f"{self.resource.partition('.')[0]}-smt{self.smt}"

    @property
    def tasks(self):
        """By name, the ranks and the cores of each. Together they fill the job, so all start at once."""
        return {"launched": (2 if self.nodes == 1 else 6, 2), "plain": (1, 2), "shell": (1, 1), "one": (1, 1)}


ALONE = [Run("local.localhost", 1, smt) for smt in (1, 2)]
ON_SLURM = [Run("guest.yaml", 2, smt) for smt in (1, 2)]
DETECTED = Run("generic.slurm", 2, 2)
"""Only in the job does it learn how the CPUs are numbered, so its plan cannot name them."""


class Cpu(NamedTuple):
    core: int
    numa_node: int


def describe(run, share):
    """Writes the run's YAML file, and returns the shell text that plans and runs it."""
    (results := share / run.name).mkdir()
    on_slurm = {"nodes": run.nodes, "walltime": 20, "mpi": "pmix"} if run.nodes > 1 else {}
    tasks = [
        {
            "name": name,
            "command": f"{'true && ' if name == 'shell' else ''}{share}/where",
            "arguments": [str(results), name],
            "ranks": ranks,
            "cores_per_rank": cores,
        }
        for name, (ranks, cores) in run.tasks.items()
    ]
    resource = {"resource": run.resource, "smt": run.smt, **on_slurm}
    product.write({"resource": resource, "tasks": tasks}, share / f"{run.name}.yaml")
    ensemble, results = shlex.join(product.COMMAND), shlex.quote(str(results))
    question = "inspect last" if run == DETECTED else f"plan {run.name}.yaml"
    return f"{ensemble} run {run.name}.yaml\n{ensemble} {question} --json >{results}/layout.json\n"


@pytest.fixture(scope="module")
def share():
    """The directory in which the guest has left its topology, and a directory for each run."""
    need("qemu-system-x86_64", "mpirun", "slurmctld", root=True)
    work = Path(os.environ["NUMA_GUEST_DIR"]).absolute()
    shutil.rmtree(share := work / "share", ignore_errors=True)
    share.mkdir(parents=True)
    (share / "guest.yaml").write_text(MACHINE)
    (share / "where").write_text(WHERE)
    (share / "where").chmod(0o755)
    bed, shared = shlex.quote(str(testbed.SCRIPT)), shlex.quote(str(share))
    (script := share / "script.sh").write_text(
        f"set -e\nmkdir /srv/runs\ncd /srv/runs\ncp {shared}/*.yaml .\n"
        f"lscpu --parse=cpu,core,node >{shared}/cpus.csv\n"
        + "".join(describe(run, share) for run in ALONE)
        + f'{bed} up /srv/bed 2\neval "$({bed} env /srv/bed)"\n'
        + "".join(describe(run, share) for run in [*ON_SLURM, DETECTED])
    )
    subprocess.run([testbed.SCRIPT.with_name("numa-guest"), work, script], check=True, timeout=GUEST_SECONDS)
    return share


@pytest.fixture
def cpus(share):
    """By id, as the guest's kernel describes them."""
    rows = [line.split(",") for line in (share / "cpus.csv").read_text().splitlines() if line[0] != "#"]
    found = {int(cpu): Cpu(int(core), int(node)) for cpu, core, node in rows}
    assert (len(found), len(set(found.values())), len({cpu.numa_node for cpu in found.values()})) == (
        16,
        8,
        4,
    )
    return found


def seen(share, run):
    """By task and rank, the host and the CPUs that the rank has found itself on."""
    found = {}
    for name, (ranks, _) in run.tasks.items():
        for rank in range(ranks):
            host, mask = (share / run.name / f"{name}.{rank}").read_text().split()
            bits = int(mask.replace(",", ""), 16)
            found[name, rank] = host, [cpu for cpu in range(bits.bit_length()) if bits >> cpu & 1]
    return found


every_run = pytest.mark.parametrize("run", [*ALONE, *ON_SLURM, DETECTED], ids=lambda run: run.name)


@every_run
def test_each_rank_is_on_the_node_and_cpus_that_ensemble_shows(share, run):
    tasks = json.loads((share / run.name / "layout.json").read_text())["tasks"]
    shown = {
        (task["path"].rpartition("/")[2], rank["rank"]): (rank["node"], sorted(rank["cpus"]))
        for task in tasks
        for rank in task["ranks"]
    }
    assert seen(share, run) == shown


@every_run
def test_each_rank_has_cores_of_its_own_in_one_numa_node(share, cpus, run):
    taken = []
    for (name, _), (host, own) in seen(share, run).items():
        cores = [cpus[cpu].core for cpu in own]
        assert [cores.count(core) for core in set(cores)] == [run.smt] * run.tasks[name][1]
        assert len({cpus[cpu].numa_node for cpu in own}) == 1
        taken += [(host, core) for core in set(cores)]
    assert len(set(taken)) == len(taken) == 8 * run.nodes
