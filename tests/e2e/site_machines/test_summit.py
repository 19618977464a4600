"""Summit and Lassen, through the stand-ins for LSF and their launchers."""

import pytest

from tests.support import product
from tests.support.site_runs import ids, job_script, launch_file, reporter, reports, resource

OLD_STYLE = """\
import os
from ensemble import AppManager, Pipeline, Stage, Task

stage = Stage()
for name in ("first", "second"):
    task = Task()
    task.name = name
    task.executable = ["./bin/solver"]
    task.pre_exec = ["cd " + os.getcwd(), "export CUDA_VISIBLE_DEVICES=0", "export OMP_NUM_THREADS=1"]
    task.cpu_reqs = {"processes": 6, "process_type": "MPI", "threads_per_process": 4, "thread_type": "OpenMP"}
    task.gpu_reqs = {"processes": 1, "process_type": None, "threads_per_process": 1, "thread_type": "CUDA"}
    stage.add_tasks(task)
pipeline = Pipeline()
pipeline.add_stages(stage)
manager = AppManager()
manager.resource_desc = {
    "resource": "ornl.summit", "project": "ABC123", "queue": "batch", "walltime": 30,
    "cpus": 336, "gpus": 12, "schema": "local",
}
manager.workflow = [pipeline]
manager.run()
assert [task.exit_code for task in stage.tasks] == [0, 0]
"""
SOLVER = {"ranks": 6, "cores_per_rank": 2, "gpus_per_rank": 1}


def device(line):
    """The node's GPU that a rank reaches, where a resource set's GPUs are numbered from 0."""
    return ids(line["set"])[int(line["cuda"])]


def test_the_old_style_task_gets_six_gpus_and_a_near_core_for_each(site):
    summit = site("ornl.summit")
    reporter("bin/solver", together=12)
    product.script(OLD_STYLE)
    assert "#BSUB -nnodes 2\n" in job_script()
    hosts = []
    for task in product.tasks().values():
        lines = reports(task)
        assert [device(line) for line in lines] == [0, 1, 2, 3, 4, 5]
        assert len({line["cpus"] for line in lines}) == 6
        for rank, line in enumerate(lines):
            first = ids(line["bound"])[0]
            assert ids(line["bound"]) == ids(line["cpus"]) == list(range(first, first + 4))
            assert first in (range(0, 84, 4) if rank < 3 else range(88, 172, 4))
            assert line["threads"] == "1"
        hosts += {line["host"] for line in lines}
    assert sorted(hosts) == ["cn1", "cn2"]
    assert summit.wait_until_empty() == []


def test_with_flags_inspect_shows_where_jsrun_really_put_the_ranks(site):
    site("ornl.summit")
    task = {"command": reporter(together=12), **SOLVER}
    product.run(
        {"resource": resource("ornl.summit", nodes=2, launch_method="jsrun_flags"), "tasks": [task, task]}
    )
    lines = [line for task in product.inspect()["tasks"] for line in reports(task)]
    assert len({(line["host"], device(line)) for line in lines}) == 12
    assert all(ids(line["gpus"]) == [device(line)] for line in lines)
    assert all(ids(line["cpus"]) == ids(line["open"]) for line in lines)


@pytest.mark.parametrize(
    ("machine", "more", "launcher"),
    [
        ("ornl.summit_prte", {}, "prun"),
        ("ornl.summit", {"launch_method": "flux"}, "flux run"),
        ("llnl.lassen", {}, "jsrun"),
    ],
)
def test_other_ways_to_launch_inside_lsf(site, machine, more, launcher):
    spool = site(machine.removesuffix("_prte"))
    gpus = 4 if machine == "llnl.lassen" else 6
    command = reporter(together=2 * gpus)
    wide = {"name": "wide", "command": command, "ranks": 2 * gpus - 1, "gpus_per_rank": 1}
    single = {"name": "single", "command": command, "gpus_per_rank": 1}
    failing = {"name": "failing", "command": "exit 3", "ranks": 2}
    stages = [{"tasks": [wide, single]}, {"tasks": [failing]}]
    product.run({"resource": resource(machine, nodes=2, **more), "stages": stages}, status=1)
    tasks = product.tasks()
    lines = reports(tasks["wide"]) + reports(tasks["single"])
    assert {(line["host"], line["cuda"]) for line in lines} == {
        (host, str(gpu)) for host in ("cn1", "cn2") for gpu in range(gpus)
    }
    assert launcher in launch_file(tasks["wide"], "launch.sh")
    assert (tasks["failing"]["exit_code"], tasks["failing"]["cause"]["kind"]) == (3, "exit")
    assert spool.wait_until_empty() == []


@pytest.mark.parametrize(
    ("given", "variable", "smt", "nodes"),
    [
        ({}, "", 4, 2),
        ({"smt": 1}, "4", 1, 8),
        ({"system_architecture": {"smt": 2, "options": ["nvme"]}}, "", 2, 4),
        ({}, "1", 1, 8),
    ],
)
def test_the_smt_level_drives_nodes_flags_cpus_and_openmp(site, monkeypatch, given, variable, smt, nodes):
    summit = site("ornl.summit")
    monkeypatch.setenv("RADICAL_SAGA_SMT", variable)
    cpus = {"processes": 2, "process_type": "MPI", "threads_per_process": 4, "thread_type": "OpenMP"}
    task = {"command": reporter(), "cpu_reqs": cpus}
    product.run({"resource": resource("ornl.summit", cpus=336, **given), "tasks": [task]})
    assert len(summit.jobs()[0].read()["hosts"]) == 1 + nodes
    assert f'#BSUB -alloc_flags "smt{smt}{" nvme" * (smt == 2)}"\n' in job_script()
    (ran,) = product.inspect()["tasks"]
    assert "OMP_PLACES-threads" in launch_file(ran, "rank.sh")
    for line in reports(ran):
        got = ids(line["bound"])
        assert got == ids(line["cpus"])
        assert (len(got), len({cpu // 4 for cpu in got})) == (4, 4 // smt)
        assert all(cpu % 4 < smt for cpu in got)
        assert line["threads"] == "4"
        # Few computers have Summit's CPUs, and threads are bound only in a rank that could be pinned.
        assert line["places"] == ("threads" if ids(line["open"]) == got else "")


def test_ranks_that_share_gpus_switch_mps_on(site):
    site("ornl.summit")
    task = {"command": reporter(), "ranks": 12, "gpus_per_rank": 0.5}
    product.run({"resource": resource("ornl.summit", nodes=1), "tasks": [task]})
    assert job_script().count("-alloc_flags") == 1
    assert '#BSUB -alloc_flags "smt4 gpumps"\n' in job_script()
    assert sorted(map(device, reports(product.inspect()["tasks"][0]))) == sorted(2 * [0, 1, 2, 3, 4, 5])


def test_tmpdir_in_the_users_shell_does_not_break_jsrun(site, monkeypatch, tmp_path):
    site("ornl.summit")
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    product.run({"resource": resource("ornl.summit"), "tasks": [{"command": "hostname"}]})
    assert product.output(product.inspect()["tasks"][0]) == "cn1\n"
