"""Functions and commands with several ranks: mpi4py and torch.distributed."""

import os
import signal
import socket
from pathlib import Path

import pytest

from ensemble import Executor
from ensemble.exceptions import InputError
from ensemble.pilot.ports import PortPool
from ensemble.worker.ports import bound_ports
from ensemble.worker.protocol import TASK_PORTS
from tests.support import manual, product
from tests.support.needs import need


def test_mpi4py_works_and_one_ranks_exception_ends_the_others(pool, need_module):
    need("mpirun")
    need_module("mpi4py")

    def total(failing):
        from mpi4py import MPI

        if MPI.COMM_WORLD.rank == failing:
            raise LookupError("no such sample")
        return MPI.COMM_WORLD.rank, MPI.COMM_WORLD.allreduce(1)

    both = pool.options(ranks=2)
    assert both.submit(total, None).result() == [(0, 2), (1, 2)]
    error = both.submit(total, 1).exception()
    assert type(error) is LookupError and "rank 1 on" in str(error.__cause__)


def test_a_killed_rank_is_named(pool):
    def train():
        if os.environ["ENSEMBLE_RANK"] == "1":
            os.kill(os.getpid(), signal.SIGKILL)

    error = pool.options(ranks=2).submit(train).exception()
    assert (error.kind, error.rank) == ("signal", 1)
    manual.assert_sample("functions.md", "batch.0002/train", str(error), ["node2"])


def test_commands_get_the_variables_of_torch_distributed(slurm):
    names = "$RANK $WORLD_SIZE $LOCAL_RANK $MASTER_ADDR $MASTER_PORT $ENSEMBLE_GPUS :$CUDA_VISIBLE_DEVICES"
    common = {"command": f"echo {names}", "ranks": 2, "gpus_per_rank": 1}
    tasks = [
        {"name": "rank", **common},
        {"name": "node", "gpu_visibility": "node", **common},
        {"name": "none", **common, "gpus_per_rank": 0},
        {"name": "spread", **common, "ranks_per_node": 1},
    ]
    product.run({"resource": {"resource": "generic.slurm", "nodes": 2, "walltime": 5}, "tasks": tasks})
    ports = []
    for name, task in product.tasks().items():
        rows = sorted(line.split(" ") for line in product.output(task).splitlines())
        assert [row[:2] for row in rows] == [["0", "2"], ["1", "2"]]
        assert {row[3] for row in rows} == {task["ranks"][0]["node"]} and rows[0][4] == rows[1][4]
        ports.append(rows[0][4])
        if name == "none":
            assert [row[2] for row in rows] == ["0", "1"]
        else:
            assert all(row[-1][1:].split(",")[int(row[2])] == row[5] for row in rows)
    assert len(set(ports)) == 4


def test_ports_are_distinct_and_avoid_those_in_use():
    with socket.create_server(("127.0.0.1", 0)) as server:
        assert server.getsockname()[1] in bound_ports()
    ports = PortPool(start=-1)
    first = ports.take({TASK_PORTS[0]})
    assert (first, ports.take({TASK_PORTS[0]})) == (TASK_PORTS[-1], TASK_PORTS[1])
    for _ in range(2 * len(TASK_PORTS)):
        ports.give_back(port := ports.take(()))
        assert port not in (first, TASK_PORTS[1])


def test_two_trainings_on_two_nodes_and_a_killed_rank(slurm, need_module):
    need_module("torch")
    here = Path.cwd()

    def train(name, endless):
        import time

        import torch
        import torch.distributed as dist

        dist.init_process_group("gloo")
        torch.manual_seed(dist.get_rank())
        model = torch.nn.Linear(4, 1)
        parallel = torch.nn.parallel.DistributedDataParallel(model)
        inputs = torch.randn(64, 4)
        (here / f"{name}-{dist.get_rank()}").write_text(str(os.getpid()))
        while len(list(here.glob("[ab]-[01]"))) < 4:  # Both trainings are now under way at once.
            time.sleep(0.05)
        step = 0
        while endless or step < 60:
            model.zero_grad()
            loss = ((parallel(inputs) - inputs.sum(1, keepdim=True)) ** 2).mean()
            loss.backward()
            with torch.no_grad():
                for each in model.parameters():
                    each.sub_(0.1 * each.grad)
            step += 1
        dist.destroy_process_group()
        return os.environ["ENSEMBLE_NODE"], model.weight.tolist(), loss.item()

    with Executor("generic.slurm", nodes=2, walltime=5) as pool:
        spread = pool.options(ranks=2, ranks_per_node=1)
        finite, endless = spread.submit(train, "a", False), spread.submit(train, "b", True)
        (first_node, weights, loss), (second_node, same_weights, _) = finite.result()
        assert first_node != second_node and weights == same_weights and loss < 0.01
        os.kill(int(product.wait_for_file("b-1")), signal.SIGKILL)
        # Without the pilot's doing, the other rank would wait for half an hour.
        error = endless.exception(timeout=30)
    node = product.inspect()["tasks"][1]["ranks"][1]["node"]
    assert (error.kind, error.rank, error.node) == ("signal", 1, node)
    assert f"rank 1 on {node}" in str(error) and "SIGKILL" in str(error)
    assert not slurm.jobs("PENDING,RUNNING")


def test_a_job_that_has_not_asked_for_gpus_says_so(slurm):
    with Executor("generic.slurm", nodes=1, walltime=5) as pool:
        pool.share(1)
        with pytest.raises(
            InputError, match=r"this job has none\. If the queue has GPUs, ask for them with `gpus`"
        ):
            pool.options(gpus_per_rank=1).submit(int)


def test_calls_run_pooled_on_every_node(slurm):
    with Executor("generic.slurm", nodes=2, walltime=5) as pool:

        def look(_):
            import time

            time.sleep(0.02)
            return os.environ["ENSEMBLE_NODE"], os.environ["CUDA_VISIBLE_DEVICES"], os.getpid()

        seen = set(pool.options(gpus_per_rank=1).map(look, range(80)))
    assert len({(node, gpu) for node, gpu, _ in seen}) == 8 and len(seen) < 30


def test_one_rank_that_was_asked_for_is_like_several(pool):
    def look():
        names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_ADDR", "MASTER_PORT")
        return os.getpid(), *map(os.getenv, names)

    one = pool.options(ranks=1)
    [first], [second] = one.submit(look).result(), next(one.map(lambda _: look(), [0]))
    assert first[1:5] == ("0", "1", "0", "127.0.0.1") and first[0] != second[0] and first[5] != second[5]
    assert pool.submit(look).result()[1:] == (None,) * 5
