"""The pretended cluster: the job's nodes, their hardware, and which parts of them steps are holding."""

import fcntl
import os
import subprocess
import sys
import time
from pathlib import Path

SUMMIT = "cores=44 threads=4 gpus=6 reserved=21,43"


def ids(text):
    """`0-2,5` as a list."""
    ranges = (item.split("-") for item in text.split(",") if item)
    return [number for ends in ranges for number in range(int(ends[0]), int(ends[-1]) + 1)]


def commas(numbers):
    return ",".join(map(str, numbers))


class Hardware:
    """From `STANDIN_NODE`, written like `SUMMIT` (add `numbering=strided` for x86), and `STANDIN_SMT`."""

    def __init__(self):
        spec = dict(item.split("=") for item in os.environ.get("STANDIN_NODE", SUMMIT).split())
        count, threads = int(spec["cores"]), int(spec.get("threads", 1))
        smt = range(int(os.environ.get("STANDIN_SMT", threads)))
        strided = spec.get("numbering") == "strided"
        self.gpus = list(range(int(spec.get("gpus", 0))))
        self.all_cores = {
            core: [core + thread * count if strided else core * threads + thread for thread in smt]
            for core in range(count)
        }
        reserved = ids(spec.get("reserved", ""))
        self.cores = {core: cpus for core, cpus in self.all_cores.items() if core not in reserved}

    def cpus(self, cores):
        return [cpu for core in cores for cpu in self.all_cores[core]]


def hosts_in(path):
    """Each host of a host file once, in order."""
    return list(dict.fromkeys(Path(path).read_text().split()))


def job_nodes():
    """The compute nodes of the batch job that this runs in."""
    if path := os.environ.get("LSB_DJOB_HOSTFILE"):
        return hosts_in(path)[1:]
    if path := os.environ.get("PBS_NODEFILE"):
        return hosts_in(path)
    if nodes := os.environ.get("SLURM_JOB_NODELIST"):
        return subprocess.check_output(["scontrol", "show", "hostnames", nodes], text=True).split()
    return [os.uname().nodename]


class Ledger:
    """One byte lock for each core and GPU, so a step that is killed gives back what it held."""

    _BYTES_A_NODE, _FIRST_GPU = 2048, 1024

    def __init__(self, path):
        self._file = os.open(path, os.O_RDWR | os.O_CREAT)

    def hold(self, pick, impossible):
        """Waits until `pick(take)` returns something, and holds what it took until this process ends.

        `take(node, cores, n, gpus, m)` gives n of these cores and m of these GPUs, or None.
        """
        if not pick(self._taker(lambda byte: True)):
            sys.exit(impossible)
        while True:
            fcntl.lockf(self._file, fcntl.LOCK_EX, 1, 0)
            if picked := pick(self._taker(self._lock)):
                fcntl.lockf(self._file, fcntl.LOCK_UN, 1, 0)
                return picked
            fcntl.lockf(self._file, fcntl.LOCK_UN, 0, 0)
            time.sleep(0.05)

    def _taker(self, lock):
        taken = set()

        def some(base, candidates, count):
            got = []
            for number in candidates:
                if len(got) < count and base + number not in taken and lock(base + number):
                    got.append(number)
            return got

        def take(node, cores, core_count, gpus, gpu_count):
            base = 1 + node * self._BYTES_A_NODE
            got = some(base, cores, core_count), some(base + self._FIRST_GPU, gpus, gpu_count)
            bytes_ = [base + core for core in got[0]] + [base + self._FIRST_GPU + gpu for gpu in got[1]]
            if len(bytes_) == core_count + gpu_count:
                taken.update(bytes_)
                return got
            for byte in bytes_:
                fcntl.lockf(self._file, fcntl.LOCK_UN, 1, byte)
            return None

        return take

    def _lock(self, byte):
        try:
            fcntl.lockf(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, byte)
        except OSError:
            return False
        return True


def fill(take, nodes, cores, gpus, size, count, per_node=None):
    """`count` pieces of `size` (cores, GPUs) as (node, cores, GPUs), from the first nodes that have room."""
    pieces = []
    for node in nodes:
        here = []
        while len(here) < (per_node or count - len(pieces)):
            if not (got := take(node, cores, size[0], gpus, size[1])):
                break
            here.append((node, *got))
        if not per_node or len(here) == per_node:
            pieces += here
        if len(pieces) == count:
            return pieces
    return None
