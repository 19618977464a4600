"""For each launch method, a batch job to run it in: real where the launcher can be installed."""

import os
import shutil
import subprocess
import sys
from dataclasses import dataclass, field, replace
from pathlib import Path

from launch_methods.base import LaunchMethod, Site
from launch_methods.launch import call_lines
from launch_methods.mpirun import dialect
from launch_methods.registry import METHODS
from launch_methods.shell import join, quote
from tests.support import fluxbed
from tests.support import launch_harness as harness
from tests.support.needs import need, unavailable
from tests.support.waiting import wait_for

STANDINS = Path(__file__).parent / "standins" / "bin"
OPEN_MPI_5 = os.environ.get("OPEN_MPI_5_BIN")
"""Debian has no Open MPI 5 and no PRRTE. This names a directory that has both, as conda-forge builds them."""

# name: launch method, batch system, program
SETUPS = {
    "fork": ("fork", "local", None),
    "openmpi-local": ("mpirun", "local", "mpirun.openmpi"),
    "hydra-local": ("mpirun", "local", "mpiexec.hydra"),
    "srun": ("srun", "slurm", None),
    "openmpi": ("mpirun", "slurm", "mpirun.openmpi"),
    "hydra": ("mpirun", "slurm", "mpiexec.hydra"),
    "ibrun": ("ibrun", "slurm", None),
    "jsrun": ("jsrun", "lsf", None),
    "jsrun_flags": ("jsrun_flags", "lsf", None),
    "pals": ("pals", "pbs", None),
    "flux": ("flux", "flux", None),
    "flux-in-slurm": ("flux", "slurm", None),
    "flux-in-lsf": ("flux", "lsf", None),
    "flux-in-pbs": ("flux", "pbs", None),
    "prun": ("prun", "lsf", None),
}
if OPEN_MPI_5:
    SETUPS["openmpi5-local"] = ("mpirun", "local", f"{OPEN_MPI_5}/mpirun")
    SETUPS["openmpi5"] = ("mpirun", "slurm", f"{OPEN_MPI_5}/mpirun")
    SETUPS["prrte"] = ("prun", "slurm", f"{OPEN_MPI_5}/prun")

# The counterparts of what the test bed sets for Open MPI 4.
_PRRTE_ON_THE_BED = {
    "PRTE_ALLOW_RUN_AS_ROOT": "1",
    "PRTE_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "PRTE_MCA_prte_tmpdir_base": "/dev/shm",
}

NODES = ("node1", "node2", "node3")


@dataclass
class Job:
    method: LaunchMethod
    site: Site
    directory: Path
    env: dict
    sbatch: list = field(default_factory=lambda: ["--exclusive", "--gres=gpu:4"])
    tasks: int = 0
    has_real_flux: bool = False

    def task(self, recipe, layout):
        self.tasks += 1
        return harness.Task(self.method, self.site, recipe, layout, f"task.{self.tasks}")

    def run(self, recipe, layout):
        task = self.task(recipe, layout)
        self.shell(task.line)
        return task.outcome()

    def background(self, call):
        """Shell text that starts `call` in a process group of its own, whose id is then `$!`."""
        harness.write(call.files)
        script = "\n".join(call_lines(call))
        return f"setsid /bin/bash -c {quote(script)} </dev/null &"

    def shell(self, *lines):
        """Runs the lines as the job's script, with the launcher's daemon around them."""
        done, script = self.directory / "job.done", self.directory / "job.sh"
        done.unlink(missing_ok=True)
        start, stop = [], []
        if service := self.method.service(self.site, self.site.batch_system, self.site.service):
            shutil.rmtree(self.site.service, ignore_errors=True)
            ready = f"[[ -e {quote(service.ready)} ]] || {{ kill -0 $daemon || exit 1; false; }}"
            start = [self.background(service.call), "daemon=$!", until(ready)]
            stop = ['kill -TERM -- "-$daemon"', 'wait "$daemon"']
        finish = f"trap {quote(f'touch {quote(str(done))}')} EXIT"
        script.write_text("\n".join(["#!/bin/bash", finish, *start, *lines, *stop, "exit 0", ""]))
        argv = ["/bin/bash", str(script)]
        if self.site.batch_system == "slurm":
            nodes = f"--nodelist={','.join(self.site.nodes)}"
            options = [nodes, f"--nodes={len(self.site.nodes)}", f"--output={self.directory}/job.log"]
            subprocess.run(
                ["sbatch", "-Q", *options, *self.sbatch, script], env=os.environ | self.env, check=True
            )
            wait_for(done.exists, "the job's script to end")
            print((self.directory / "job.log").read_text())
            return
        if self.site.batch_system == "flux" and self.has_real_flux:
            options = [f"--nodes={len(self.site.nodes)}", "--exclusive", f"--output={self.directory}/job.log"]
            options.append(f"--requires=host:{','.join(self.site.nodes)}")
            env = os.environ | self.env
            job = subprocess.check_output(["flux", "batch", *options, script], env=env, text=True).strip()
            # To its very end, since Fluxion refuses to wait for nodes whose job has no time limit.
            subprocess.run(["flux", "job", "wait-event", "--timeout=120", job, "clean"], env=env, check=True)
            print((self.directory / "job.log").read_text())
            return
        if self.site.batch_system == "flux":
            hosts = f"--test-hosts={','.join(self.site.nodes)}"
            argv = ["flux", "start", f"--test-size={len(self.site.nodes)}", hosts, *argv]
        harness.run_here(join(argv), **self.env)


def until(condition):
    """Shell text that waits for a condition, and gives up after 30 s."""
    return f"SECONDS=0; until {condition}; do ((SECONDS < 30)) || exit 1; sleep 0.02; done"


def standin_variables(directory, batch_system, nodes=NODES, hardware="cores=8 threads=2 gpus=4"):
    """What a job of this batch system tells the stand-ins."""
    path = os.pathsep.join([str(STANDINS), str(Path(sys.executable).parent), os.environ["PATH"]])
    variables = {"PATH": path, "STANDIN_NODE": hardware, "STANDIN_TMP": str(directory)}
    hosts = directory / "job.hosts"
    if batch_system == "lsf":
        hosts.write_text("batch1\n" + "".join(f"{node}\n" * 8 for node in nodes))
        variables["LSB_DJOB_HOSTFILE"] = str(hosts)
    elif batch_system == "pbs":
        hosts.write_text("".join(f"{node}.cluster.test\n" for node in nodes))
        variables["PBS_NODEFILE"] = str(hosts)
    return variables


def make_job(request, name, topology=None, hardware="cores=8 threads=2 gpus=4", **settings):
    method_name, batch_system, program = SETUPS[name]
    directory = request.getfixturevalue("tmp_path") / "it's a, b"
    directory.mkdir()
    method = METHODS[method_name]
    if batch_system == "slurm":
        request.getfixturevalue("slurm")
    elif batch_system != "local" and os.geteuid() != 0:
        unavailable("the stand-ins need root to give each rank its node's name")
    if method_name == "mpirun":
        need(program)
        method = dialect(subprocess.check_output([program, "--version"], text=True))
    names = [harness.HERE] if batch_system == "local" else NODES
    settings = {"command": program, "gpu_numbering": "launcher", **settings}
    site = harness.site(
        directory, dict.fromkeys(names, topology or harness.node()), method_name, batch_system, **settings
    )
    if method.service(site, batch_system, ""):
        site = replace(site, service=str(directory / "service"))
    env = standin_variables(directory, batch_system, names, hardware)
    # The stand-ins for jsrun and PALS serve no PMI, without which real brokers do not find each other.
    has_real_flux = method_name == "flux" and batch_system in ("flux", "slurm") and fluxbed.is_installed()
    if has_real_flux and batch_system == "flux":
        env = {"PATH": request.getfixturevalue("_real_flux")("node", hardware).path}
    elif has_real_flux:
        env = fluxbed.inside_slurm(directory.parent)
    env |= _PRRTE_ON_THE_BED if program and "/" in program else {}
    return Job(method, site, directory, env, has_real_flux=has_real_flux)
