"""Every rank can open the GPU that it is given, on a Slurm that confines steps to their devices."""

from pathlib import Path

import pytest

from tests.support import product, testbed
from tests.support.resources import SLURM
from tests.support.slurm_runs import in_a_job, opened, sweep

TWO_TYPES = """
sed -i 's/^NodeName=node[34] /&Gres=gpu:a100:2,gpu:t4:2 /' slurm.conf
files=$(sed 's/.*File=//; s/\\[.*//' gres.conf)
cat >gres.conf <<END
NodeName=node[1-2] Name=gpu File=$files[0-3]
NodeName=node[3-4] Name=gpu Type=a100 File=$files[0-1]
NodeName=node[3-4] Name=gpu Type=t4 File=$files[2-3]
END
cat >>slurm.conf <<END
PartitionName=plain Nodes=node[1-2]
PartitionName=mixed Nodes=node[3-4]
END
"""
NODE = {"sockets": 2, "cores_per_socket": 4, "threads_per_core": 2, "gpu_cores": ["0-3", "0-3", "4-7", "4-7"]}
DESCRIBED = {
    "node": NODE,
    "gpus": {"variable": "CUDA_VISIBLE_DEVICES", "numbering": "node"},
    "batch": {"system": "slurm", "gpu_option": "--gpus-per-node={gpus}"},
    "launch": {"method": "srun"},
}


@pytest.fixture(scope="module")
def _confining():
    with testbed.started("4", features="cgroups", edit=TWO_TYPES) as bed:
        yield bed


@pytest.fixture
def bed(_confining, _own_environment, monkeypatch):
    _confining.log_in(monkeypatch)
    yield _confining
    _confining.cancel_all()


@pytest.mark.parametrize(
    ("options", "gpus", "ranks"),
    [
        ("-p plain --ntasks-per-node=4 --gpus-per-task=1", {0, 1, 2, 3}, 8),
        ("-p plain --exclusive", {0, 1, 2, 3}, 8),
        ("-p plain --ntasks-per-node=4 -c2 --gpus=5", None, 2),
        ("-p plain --ntasks-per-node=4 -c2 --gpus=5", None, 0),
        ("-p mixed --ntasks-per-node=4 -c2 --gres=gpu:3", {0, 1, 2}, 6),
        ("-p mixed --ntasks-per-node=2 -c4 --gpus-per-task=t4:1", {2, 3}, 4),
    ],
)
def test_inside_the_users_job(bed, options, gpus, ranks):
    document = {"resource": "generic.slurm", "tasks": sweep(bed, ranks=ranks)}
    assert in_a_job(bed, ["-N2", *options.split()], document)[1] == 0, Path("job.out").read_text()
    assert gpus in (None, opened())
    assert ("some GPUs may stay idle" in Path("job.out").read_text()) == ("=4 --gpus-per-task" in options)


@pytest.mark.parametrize(
    ("queue", "options", "gpus"),
    [
        ("plain", ["--gres=gpu:1"], {0}),
        ("mixed", ["--gres=gpu:t4:2"], {2, 3}),
        ("mixed", [], {0, 1, 2, 3}),
    ],
)
def test_in_a_submitted_job(bed, queue, options, gpus):
    resource = SLURM | {"queue": queue, "batch_options": options}
    product.run({"resource": resource, "tasks": sweep(bed, ranks=2 * len(gpus))})
    assert opened() == gpus
    too_many = {"command": "true", "gpus_per_rank": len(gpus) + 1}
    assert f"has {len(gpus)}" in product.run({"resource": resource, "tasks": [too_many]}, status=2).stderr


@pytest.mark.parametrize("mpirun", ["mpirun.openmpi", "mpirun.mpich"])
def test_under_mpirun_whose_first_ranks_run_beside_the_batch_script(bed, mpirun):
    launcher = {"launch_method": "mpirun", "launcher_command": mpirun}
    resource = SLURM | launcher | {"queue": "mixed", "batch_options": ["--gres=gpu:t4:2"]}
    product.run({"resource": resource, "tasks": sweep(bed, singles=2, ranks=4)})
    assert opened() == {2, 3}


def test_under_mpirun_in_an_interactive_step(bed):
    resource = {"resource": "generic.slurm", "launch_method": "mpirun", "launcher_command": "mpirun.openmpi"}
    task = sweep(bed, singles=0, ranks=4)[0] | {"ranks": 2}
    document = product.write({"resource": resource | {"node_local_mpi": False}, "tasks": [task]})
    bed.output("srun", "-p", "mixed", "-n1", "-c8", "--gres=gpu:t4:2", *product.COMMAND, "run", document)
    assert opened() == {2, 3}


def test_a_described_machine_in_part_of_its_nodes(bed):
    document = {"resource": product.write(DESCRIBED, "site.yaml"), "tasks": sweep(bed, ranks=4)}
    options = ["-N2", "-p", "mixed", "--ntasks-per-node=2", "-c4", "--gres=gpu:t4:2"]
    assert in_a_job(bed, options, document)[1] == 0, Path("job.out").read_text()
    assert opened() == {2, 3}


def test_tasks_keep_to_what_a_step_holds_where_it_may_not_ask_for_more(bed):
    machine = {"extends": "generic.slurm", "launch": {"replace_options": {"--gres": None}}}
    document = {"resource": product.write(machine, "site.yaml"), "tasks": sweep(bed, ranks=0)}
    options = ["-N2", "-p", "plain", "--ntasks-per-node=4", "--gpus-per-task=1"]
    assert in_a_job(bed, options, document)[1] == 0, Path("job.out").read_text()
    assert len(opened()) == 1
    assert "workers hold fewer GPUs than the job has" in Path("job.out").read_text()


def test_a_rank_without_its_gpu_does_not_run(bed):
    resource = SLURM | {"queue": "plain", "launcher_options": ["--gpu-bind=map_gpu:0"]}
    task = {"name": "bound", "command": "touch ran", "gpus_per_rank": 1, "ranks": 8}
    product.run({"resource": resource, "tasks": [task]}, status=1)
    cause = product.tasks()["bound"]["cause"]
    assert "lacks a GPU" in cause["message"]
    assert "`launcher_options`" in cause["message"]
