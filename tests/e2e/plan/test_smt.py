"""The SMT level on the Slurm machines, whose nodes the test bed cannot play."""

import json

import pytest

from tests.support.product import ensemble, write


@pytest.mark.parametrize(
    ("machine", "smt", "cpus", "nodes", "flag", "step"),
    [
        ("ornl.frontier", 1, 224, 4, "--threads-per-core=1", 1),
        ("ornl.frontier", 2, 224, 2, "--threads-per-core=2", 64),
        ("csc.lumi", 1, 224, 4, "--hint=nomultithread", 1),
        ("csc.lumi", 2, 224, 2, "--hint=multithread", 64),
        ("nersc.perlmutter_gpu", 1, 256, 4, "--threads-per-core=1", 1),
        ("nersc.perlmutter_gpu", 2, 256, 2, "--threads-per-core=2", 64),
    ],
)
def test_the_level_drives_nodes_flags_cpus_and_openmp(machine, smt, cpus, nodes, flag, step):
    wanted = {"resource": machine, "project": "ABC", "walltime": 30, "cpus": cpus, "smt": smt}
    task = {"command": "x", "ranks": 2, "threads_per_rank": 2, "openmp": True}
    found = json.loads(ensemble("plan", write({"resource": wanted, "tasks": [task]}), "--json").stdout)
    assert (found["nodes"], found["smt"]) == (nodes, smt)
    assert f"#SBATCH {flag}\n" in found["batch_script"]
    (planned,) = found["tasks"]
    # Two neighbouring cores, or the two threads of one.
    assert [rank["cpus"][1] - rank["cpus"][0] for rank in planned["ranks"]] == [step, step]
    wrapper = planned["files"]["task.000000.rank.sh"]
    assert "_ens_threads=2" in wrapper and "OMP_PLACES-threads" in wrapper
