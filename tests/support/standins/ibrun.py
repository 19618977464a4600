"""TACC's ibrun: a stretch of the job's host list, handed to the launcher of the MPI that is loaded.

`TACC_MPI_GETMODE` names that launcher, as it does at TACC. With `STANDIN_MPIRUN`, that real launcher starts
the ranks.
"""

import os
import re
import subprocess
import sys
import tempfile
from collections import Counter

from tests.support.standins import ranks

_RANK_VARIABLES = {
    "impi_hydra": (("PMI_RANK",), ("MPI_LOCALRANKID",)),
    "mvapich2_ssh": (("MV2_COMM_WORLD_RANK", "MPIRUN_RANK", "PMI_ID"), ("MV2_COMM_WORLD_LOCAL_RANK",)),
    "openmpi_ssh": (("OMPI_COMM_WORLD_RANK", "PMIX_RANK"), ("OMPI_COMM_WORLD_LOCAL_RANK",)),
}


def main(argv):
    if "SLURM_JOB_ID" not in os.environ:
        sys.exit("ERROR: ibrun must be run on a compute node")
    given = {}
    while argv[:1] in (["-n"], ["-o"]):
        if not (argv[1:] and argv[1].isdecimal()):
            sys.exit(f"ERROR: {argv[0]} needs a number")
        given[argv[0]], argv = int(argv[1]), argv[2:]
    # It has no other options, and takes any other word for the program.
    if not argv:
        sys.exit("ERROR: no program")
    if len(given) == 1:
        sys.exit("ERROR: -n and -o must be used together")
    hosts = _host_list()
    size, offset = given.get("-n", len(hosts)), given.get("-o", 0)
    if not size or offset + size > int(os.environ.get("MY_NSLOTS", len(hosts))):
        sys.exit(f"ERROR: -n {size} from -o {offset} exceeds the {len(hosts)} slots of the job")

    hosts, mode = hosts[offset : offset + size], os.environ.get("TACC_MPI_GETMODE", "impi_hydra")
    _say(f"Starting up job {os.environ['SLURM_JOB_ID']}")
    _say("Starting parallel tasks...")
    # On the way to another node the command passes through a shell, which splits it anew.
    command = " ".join(argv).split()
    if launcher := os.environ.get("STANDIN_MPIRUN"):
        status = _hand_over(launcher, mode, hosts, command)
    else:
        ranks.become_daemon()
        status = ranks.run(
            ranks.number([ranks.Rank(host) for host in hosts], *_RANK_VARIABLES[mode]), command
        )
    _say("Shutdown complete. Exiting.")
    return status


def _hand_over(launcher, mode, hosts, command):
    if mode == "openmpi_ssh":
        option, lines = "-hostfile", [f"{host} slots={count}" for host, count in Counter(hosts).items()]
    else:
        option, lines = "-machinefile", hosts
    with tempfile.NamedTemporaryFile("w") as file:
        print(*lines, sep="\n", file=file, flush=True)
        return subprocess.call([launcher, "-np", str(len(hosts)), option, file.name, *command])


def _host_list():
    """Each node of the job, once for each task that it is to have."""
    nodes = subprocess.check_output(
        ["scontrol", "show", "hostnames", os.environ["SLURM_NODELIST"]], text=True
    )
    nodes = nodes.split()
    if each := int(os.environ.get("IBRUN_TASKS_PER_NODE", "0")):
        counts = [each] * len(nodes)
    else:
        runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ["SLURM_TASKS_PER_NODE"])
        counts = [int(tasks) for tasks, times in runs for _ in range(int(times or 1))]
    return [node for node, count in zip(nodes, counts, strict=True) for _ in range(count)]


def _say(text):
    if os.environ.get("IBRUN_QUIET") != "1":
        print(f"TACC:  {text}", flush=True)
