"""Runs one Snakefile of short jobs on the Slurm test bed, with Ensemble's executor and with Snakemake's own for Slurm.

It prints the time of each whole command, and the jobs that Slurm has had for it. Needs root, Slurm with accounting, and
`hpc-ensemble[snakemake]`. The peer is installed on first use. The bed has only loopback, and ends with this command.
"""

import argparse
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from comparison.bed import run_sealed, start_slurm
from comparison.contender import Failure, PythonPeer, expect, last_line, output_of
from comparison.options import absolute, count

NODES, AT_ONCE = 4, 32
"""So many jobs fill the bed's cores."""
TARGET = 1 / 3
SNAKEFILE = """\
rule all:
    input: expand("out/{{n}}.txt", n=range({jobs}))

rule case:
    output: "out/{{n}}.txt"
    resources: mem_mb=100, runtime=5
    {body}
"""
BODIES = {
    "shell": 'shell: "echo {wildcards.n} > {output}"',
    "run": "run: Path(output[0]).write_text(wildcards.n)",
}
OURS = ["--executor", "ensemble", "--ensemble-resource", "generic.slurm"]
OURS += ["--ensemble-nodes", str(NODES), "--ensemble-walltime", "30"]
# By default it first looks after 40 s, and then every 40 to 180 s.
THEIRS = ["--executor", "slurm", "--slurm-init-seconds-before-status-checks", "1"]
THEIRS += ["--seconds-between-status-checks", "1", "--slurm-no-account"]


class SlurmPlugin(PythonPeer):
    name, distribution = "snakemake-slurm", "snakemake-executor-plugin-slurm"


class Run(NamedTuple):
    seconds: float
    slurm_jobs: int


def measure(python: str, options: list[str], jobs: int, rule: str, scratch: Path) -> Run:
    directory, before = Path(tempfile.mkdtemp(dir=scratch)), last_job()
    (directory / "Snakefile").write_text(SNAKEFILE.format(jobs=jobs, body=BODIES[rule]))
    # The default scheduler starts a solver for each choice of jobs, which these have no use for.
    argv = [python, "-m", "snakemake", "--jobs", str(AT_ONCE), "--scheduler", "greedy", *options]
    log, start = directory / "log", time.perf_counter()
    with log.open("wb") as file:
        try:
            done = subprocess.run(argv, cwd=directory, stdout=file, stderr=file, timeout=1800, check=False)
        except subprocess.TimeoutExpired:
            raise Failure(f"Snakemake has not finished in {directory}") from None
    seconds = time.perf_counter() - start
    if done.returncode:
        raise Failure(f"Snakemake has failed in {directory}: {last_line(log.read_text())}")
    expect(
        "right files", sum(path.read_text().strip() == path.stem for path in directory.glob("out/*")), jobs
    )
    while output_of("squeue", "-h"):
        if time.perf_counter() - start > seconds + 60:
            raise Failure(f"a job is left of the run in {directory}")
        time.sleep(0.2)
    return Run(seconds, last_job() - before)


def last_job() -> int:
    """Returns the id of the bed's latest job. They count from 1."""
    return max(map(int, output_of("squeue", "-h", "--states=all", "-o", "%i").split()), default=0)


def keep_slurm_conf(folder: Path) -> None:
    """Puts an srun on PATH that finds the bed's settings. The peer unsets SLURM_CONF, which a site does not need."""
    folder.mkdir()
    real = shlex.join(["env", f"SLURM_CONF={os.environ['SLURM_CONF']}", shutil.which("srun") or "srun"])
    (folder / "srun").write_text(f'#!/bin/sh\nexec {real} "$@"\n')
    (folder / "srun").chmod(0o755)
    os.environ["PATH"] = f"{folder}:{os.environ['PATH']}"


def benchmark(options: argparse.Namespace, peer: SlurmPlugin, version: str) -> int:
    os.environ["TESTBED_WITH"] = "accounting"  # The peer asks sacct how its jobs stand.
    os.environ["TESTBED_MAX_SUBMIT"] = str(10 * AT_ONCE)
    start_slurm(options.inside / "bed", NODES)
    keep_slurm_conf(options.inside / "bin")
    ours, theirs = (
        measure(python, arguments, options.jobs, options.rule, options.inside)
        for python, arguments in ((sys.executable, OURS), (peer.python, THEIRS))
    )
    print(
        f"{options.jobs} jobs of a `{options.rule}` rule\n\n| Executor | Seconds | Slurm jobs |\n|---|---|---|"
    )
    for name, run in (("Ensemble", ours), (f"{peer.distribution} {version}", theirs)):
        print(f"| {name} | {run.seconds:.1f} | {run.slurm_jobs} |")
    ratio = ours.seconds / theirs.seconds
    verdict = "met" if ratio <= TARGET and ours.slurm_jobs == 1 else "missed"
    print(f"\nEnsemble takes {ratio:.3f} of the time. The target is {TARGET:.2f}, in one job ({verdict}).")
    return 0


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "ensemble", "peers")
    add("--jobs", type=count, default=200, help="the Snakefile's jobs")
    add("--rule", choices=list(BODIES), default="shell", help="a `run` rule needs a Snakemake for each job")
    add(
        "--environments", type=absolute, default=str(cache), metavar="DIR", help="where the peer is installed"
    )
    add("--inside", type=Path, help=argparse.SUPPRESS)
    options, peer = parser.parse_args(), SlurmPlugin()
    try:
        version = peer.prepare(options.environments)
    except Failure as failure:
        sys.exit(f"error: {failure}")
    # The sealed process has another home.
    sys.argv += ["--environments", str(options.environments)]
    return run_sealed(__file__, options.inside, lambda: benchmark(options, peer, version))


if __name__ == "__main__":
    sys.exit(main())
