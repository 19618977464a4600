"""MPI rules, GPUs, pools and the ends of a run, on the real Slurm."""

import os
import re
import signal
from pathlib import Path

import pytest

from tests.support import product
from tests.support.needs import need
from tests.support.snakemake_runs import COMMAND, ON_SLURM, run, start, words
from tests.support.waiting import until, wait_for


def test_the_example_runs_lammps_on_four_ranks_and_gives_each_measurement_a_gpu(slurm):
    need("lmp")
    run(None, "--snakefile", product.ROOT / "examples/snakemake/Snakefile", *ON_SLURM)
    found = re.findall(r":(\S+) with numpy, given GPU (\d)\n", Path("distances.txt").read_text())
    cool, hot = (float(distance) for distance, _ in found)
    assert 0.9 < hot < cool < 1.188  # That is the crystal's.
    assert Path("melt/1.5/lammps.log").read_text().count("on 4 procs") == 1
    tasks = product.tasks()
    assert [int(gpu) for _, gpu in found] == [
        tasks[f"measure,T={t}"]["ranks"][0]["gpus"][0] for t in (1.5, 3.0)
    ]
    assert len(product.inspect()["jobs"]) == 1


MPI = """
rule all:
    input: "twice", "python", "broken"

rule twice:
    output: "twice"
    resources: mpi="srun --mpi=pmi2", tasks=4, nodes=2, gpu=4
    shell:
        '''
        echo once "[$CUDA_VISIBLE_DEVICES]" >> around
        mkdir sub; cd sub; export WORD="a 'b'"
        {resources.mpi} -n {resources.tasks} {config[program]} | sort > ../{output}
        echo fed | timeout 60 srun -n $SLURM_NTASKS bash -c \\
            'echo $ENSEMBLE_RANK $(uname -n) $CUDA_VISIBLE_DEVICES ${{PWD##*/}} $WORD $(head -1)' > ../places
        '''

rule python:
    output: "python"
    resources: mpi="mpirun", tasks=2
    run:
        shell("echo python >> around; {resources.mpi} -np {resources.tasks} {config[program]} > {output}")
        shell("! {resources.mpi} -np 2 false")

rule broken:
    output: "broken"
    resources: tasks=2
    shell: "srun bash -c 'exit $((3 * ENSEMBLE_RANK))'; touch {output}"
"""


def test_an_mpi_rule_runs_once_and_its_ranks_are_where_the_plan_says(slurm, allreduce):
    printed = run(MPI, *ON_SLURM, "--keep-going", "--config", f"program={allreduce('mpich')}", status=1)
    tasks = product.tasks()
    assert [tasks[name]["state"] for name in ("twice", "python", "broken")] == ["DONE", "DONE", "FAILED"], (
        printed
    )
    assert sorted(Path("around").read_text().splitlines()) == ["once []", "python"]
    ranks = tasks["twice"]["ranks"]
    assert len({rank["node"] for rank in ranks}) == 2
    assert Path("twice").read_text().splitlines() == [
        f"rank={rank['rank']} size=4 sum=10 host={rank['node']}" for rank in ranks
    ]
    assert sorted(Path("places").read_text().splitlines()) == [
        f"{rank['rank']} {rank['node']} {rank['gpus'][0]} sub a 'b' fed" for rank in ranks
    ]
    assert Path("python").read_text().count("size=2 sum=3") == 2
    assert re.search(r"broken: \[exit, rank 1 on node\d\] the command exited with status 3", printed)
    assert "skipped" not in printed


LATE = """
rule all:
    input: lambda _: f"deep/{Path(checkpoints.count.get().output[0]).read_text().strip()}/back"

checkpoint count:
    output: "new/count"
    resources: slurm_partition="cpu"
    shell: "echo $SLURM_JOB_PARTITION > {output}"

rule here:
    output: "deep/{name}/here"
    resources: slurm_partition="cpu"
    shell: "echo $SLURM_JOB_PARTITION > {output}"

rule train:
    input: "deep/{name}/here"
    output: "deep/{name}/gpus"
    resources: slurm_partition="gpu", gres="gpu:2"
    shell: "echo $(cat {input}) $SLURM_JOB_PARTITION $CUDA_VISIBLE_DEVICES > {output}"

use rule here as back with:
    input: "deep/{name}/gpus"
    output: "deep/{name}/back"
"""


def test_rules_behind_a_checkpoint_get_their_partitions_and_see_files_through_slow_caches(
    own_slurm, tmp_path
):
    bed = own_slurm(4, features="partitions", cached=tmp_path)
    product.write(LATE, "Snakefile")
    command = f'cd {tmp_path} && exec "$@" 2>&1'
    options = "--executor", "ensemble", "--jobs", "4", "--latency-wait", "0", *ON_SLURM
    printed = bed.control("login", "bash", "-c", command, "bash", *COMMAND, *options)
    assert words("deep/cpu/gpus") == ["cpu", "gpu", "0,1"]
    assert words("deep/cpu/back") == ["cpu"]
    assert "another takes over" in printed
    assert "Waiting at most" not in printed
    assert {job["pool"] for job in product.inspect()["jobs"]} == {"cpu", "gpu"}


WAITING = """
rule all:
    input: "1.done", "2.done"

rule wait:
    output: "{n}.done"
    threads: 16
    shell: "echo {wildcards.n} >> started; %s; touch {output}"
"""


@pytest.mark.parametrize("end", ["Ctrl-C", "SIGTERM", "scancel", "SIGKILL in the queue"])
def test_no_end_of_a_run_leaves_a_job(slurm, end):
    product.write({"resource": {"batch_options": ["--hold"] if "queue" in end else []}}, "jobs.yaml")
    process = start(WAITING % until("go"), *ON_SLURM, "--ensemble-config", "jobs.yaml", "--retries", "1")
    if "queue" in end:
        wait_for(lambda: len(list(Path(".snakemake/incomplete").glob("*"))) == 2, "both jobs to be submitted")
        assert slurm.jobs("PENDING")
        process.kill()
    else:
        first = product.wait_for_file("started").strip()
    if end == "Ctrl-C":
        os.killpg(process.pid, signal.SIGINT)
    elif end == "scancel":
        slurm.output("scancel", *slurm.jobs())
    elif end == "SIGTERM":
        wait_for(lambda: any(task["state"] == "RUNNING" for task in product.inspect()["tasks"]), "the start")
        process.terminate()
        wait_for(
            lambda: any(task["state"] == "CANCELED" for task in product.inspect()["tasks"]), "the other's end"
        )
        Path("go").touch()
    done = product.finish(process, None)
    wait_for(lambda: not slurm.jobs(), "the queue to be empty")
    assert done.returncode != 0
    assert "Traceback" not in done.stderr
    assert [path.stem for path in Path().glob("*.done")] == ([first] if end == "SIGTERM" else [])
    if end == "scancel":
        assert "[canceled" in done.stderr
        assert "Run Snakemake again to go on" in done.stderr
