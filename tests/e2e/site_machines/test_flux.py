"""Whole runs under Flux, as Tuolumne's batch system and inside Slurm: the real one if it is on PATH."""

import os
import shutil
import socket
import tempfile
from functools import partial
from pathlib import Path

import psutil
import pytest

from tests.support import fluxbed, journals, product
from tests.support.site_runs import launch_file, meeting, program, reporter, reports, resource
from tests.support.standins.sites import PROGRAMS
from tests.support.waiting import wait_for

WHERE = "echo $ENSEMBLE_RANK $(hostname)"


@pytest.fixture
def tuolumne(site):
    cluster = site("llnl.tuolumne", size=4)
    yield cluster
    assert cluster.wait_until_empty() == []


@pytest.fixture
def inside_slurm(slurm, monkeypatch):
    return with_flux_on_the_nodes(monkeypatch)


def with_flux_on_the_nodes(monkeypatch):
    stand_in = {"PATH": f"{PROGRAMS}:{os.environ['PATH']}", "STANDIN_NODE": "cores=8 threads=2 gpus=4"}
    for name, value in (fluxbed.inside_slurm(Path.cwd()) if fluxbed.is_installed() else stand_in).items():
        monkeypatch.setenv(name, value)
    return {"resource": "generic.slurm", "nodes": 2, "walltime": 5, "launch_method": "flux"}


def run(tasks, status=0, machine="llnl.tuolumne", **more):
    product.run({"resource": resource(machine, **{"nodes": 2, **more}), "tasks": tasks}, status=status)
    return product.tasks()


def start(tasks, **more):
    document = {"resource": resource("llnl.tuolumne", **{"nodes": 2, **more}), "tasks": tasks}
    return product.start(*product.COMMAND, "run", product.write(document))


def lines(task):
    return sorted(product.output(task).splitlines())


def as_planned(task):
    return [f"{number} {rank['node']}" for number, rank in enumerate(task["ranks"])]


def pilot_log():
    (log,) = Path("sessions").glob("*/pilot.log")
    return log.read_text()


def test_uneven_and_overlapping_tasks_land_as_planned(tuolumne):
    command = reporter(together=10)
    tasks = run(
        [
            {"name": "uneven", "command": command, "ranks": 3, "ranks_per_node": 2, "gpus_per_rank": 1},
            {"name": "wide", "command": command, "ranks": 2, "cores_per_rank": 21, "gpus_per_rank": 1},
            {"name": "half", "command": command, "ranks": 2, "gpus_per_rank": 0.5},
            {"name": "other-half", "command": command, "ranks": 2, "gpus_per_rank": 0.5},
            {"name": "single", "command": command, "gpus_per_rank": 1},
        ]
    )
    hosts = [line["host"] for line in reports(tasks["uneven"])]
    assert hosts[0] == hosts[1] != hosts[2]
    everyone = [line for task in tasks.values() for line in reports(task)]
    assert all((line["rocr"], line["cuda"]) == (line["gpus"], "") for line in everyone)
    assert len({(line["host"], line["rocr"]) for line in everyone}) == 8
    assert "flux run" in launch_file(tasks["uneven"], "launch.sh")
    assert not list(Path(tasks["single"]["sandbox"]).glob("*.launch.sh"))
    assert "of its own" not in pilot_log()
    assert not list(Path("sessions").rglob("submitter.contact"))


def test_tasks_end_with_their_true_causes(tuolumne):
    spin = "bash -c 'until ((SECONDS > 3)); do :; done'"
    texts = {
        "background": {"command": "sleep 345 & true"},
        "reads": {"command": "cat", "timeout": 40},
        "deaf": {"command": "trap '' TERM; sleep 345", "timeout": 1},
        "stalled": {"command": "sleep 345", "stall_timeout": 1},
        "busy": {"command": f"((ENSEMBLE_RANK)) || {spin}", "stall_timeout": 2.5},
        "killed": {"command": "((ENSEMBLE_RANK == 0)) || kill -KILL $$; sleep 345"},
        "killed-last": {"command": "((ENSEMBLE_RANK == 0)) || { sleep 1; kill -KILL $$; }"},
        "failed": {"command": "((ENSEMBLE_RANK == 0)) || exit 3; sleep 345"},
    }
    tasks = run([{"name": name, "ranks": 2, **fields} for name, fields in texts.items()], status=1)
    assert {name: (task["cause"] or {}).get("kind") for name, task in tasks.items()} == {
        "background": None,
        "reads": None,
        "deaf": "timeout",
        "stalled": "stalled",
        "busy": None,
        "killed": "signal",
        "killed-last": "signal",
        "failed": "exit",
    }
    assert (tasks["killed"]["exit_code"], tasks["killed"]["cause"]["rank"]) == (137, 1)
    assert (tasks["failed"]["exit_code"], tasks["failed"]["cause"]["rank"]) == (3, 1)
    assert tasks["busy"]["usage"]["cpu_seconds"] > 0


def test_ranks_get_what_the_launch_script_has_and_write_their_output_themselves(request, tuolumne):
    # Where appending from several nodes is not safe, the output has to go through Flux.
    nfs = Path(program("nfs/stat", "echo nfs")).parent
    much = r"seq -f $ENSEMBLE_RANK-%099g 2000; printf '\377 no newline' >&2"
    spread = {"ranks": 2, "ranks_per_node": 1}
    is_file = "[[ -f /dev/stdout ]] && echo file || echo pipe"
    on_nfs = {"command": f"{is_file}; {much}", "pre_launch": [f"PATH={nfs}:$PATH"], **spread}
    elsewhere = Path(tempfile.mkdtemp(dir="/dev/shm"))
    request.addfinalizer(lambda: shutil.rmtree(elsewhere))
    tasks = run(
        [
            {"name": "direct", "command": is_file, **spread},
            {"name": "nfs", **on_nfs},
            {"name": "not-shared", "stdout": str(elsewhere / "out"), **on_nfs},
            {"name": "one-node", "command": is_file, "pre_launch": [f"PATH={nfs}:$PATH"], "ranks": 2},
            {
                "name": "prepared",
                "pre_launch": ["export WORDS=$'a \"b\"\\n{{'; ulimit -Sn 777; umask 027"],
                "command": "echo ${WORDS@Q} $(ulimit -Sn) $(umask)",
                **spread,
            },
        ]
    )
    assert lines(tasks["direct"]) == lines(tasks["one-node"]) == ["file"] * 2
    numbers = [f"{rank}-{number:099}" for rank in (0, 1) for number in range(1, 2001)]
    assert lines(tasks["nfs"]) == [*numbers, "file", "pipe"]
    assert lines(tasks["not-shared"]) == [*numbers, "pipe", "pipe"]
    for name in ("nfs", "not-shared"):
        assert Path(tasks[name]["stderr"]).read_bytes() == 2 * b"\xff no newline"
    assert lines(tasks["prepared"]) == ["$'a \"b\"\\n{{' 777 0027"] * 2


def test_a_task_on_any_node_has_that_nodes_broker_and_the_users_umask(request, tuolumne, monkeypatch):
    os.mkdir("arrived")
    request.addfinalizer(partial(os.umask, os.umask(0o007)))
    monkeypatch.setenv("SHELLOPTS", "errexit:nounset")
    tasks = run(2 * [{"command": f"flux getattr rank; umask; {meeting(2)}", "cores_per_rank": 84}])
    assert sorted(map(product.output, tasks.values())) == ["0\n0007\n", "1\n0007\n"]


def test_an_added_broker_and_a_drained_node(tuolumne):
    drain = "flux resource drain $(flux exec --rank=2 hostname)"
    task = {"name": "all", "command": WHERE, "ranks": 3, "ranks_per_node": 2}
    setup = [f"flux exec --rank=2 hostname >{Path.cwd()}/drained", drain]
    options = ["--add-brokers=1", "--conf=resource.norestrict=true"]  # Or it would keep to the real cores.
    done = run([task], nodes=3, batch_options=options, setup=setup)["all"]
    assert lines(done) == as_planned(done)
    drained = Path("drained").read_text().strip()
    assert drained not in {rank["node"] for rank in done["ranks"]}
    assert f"{drained} (drained" in journals.text()


def test_a_lost_node_costs_only_its_tasks_an_attempt(tuolumne):
    here = Path.cwd()
    wait = f"[[ -e {here}/crashed ]] || {{ echo >{here}/on-$(hostname); sleep 345; }}"
    client = start(
        [{"name": "wide", "command": f"{wait}; {WHERE}", "ranks": 2, "ranks_per_node": 1}], nodes=3
    )
    hosts = wait_for(lambda: len(found := list(here.glob("on-*"))) == 2 and found, "both ranks")
    victim = next(name for file in hosts if f"starts on {(name := file.name[3:])}" not in pilot_log())
    Path("crashed").touch()
    tuolumne.crash(victim)
    product.finish(client)
    task = product.tasks()["wide"]
    assert lines(task) == as_planned(task)
    assert victim not in product.output(task)
    assert '"node_lost"' in journals.text()


def test_flux_cancel_with_tasks_that_ignore_term(tuolumne):
    text = f"trap '' TERM HUP; echo >{Path.cwd()}/began$ENSEMBLE_RANKS; sleep 345"
    client = start([{"command": text, "ranks": ranks} for ranks in (1, 2)])
    product.wait_for_file("began1")
    product.wait_for_file("began2")
    tuolumne.jobs()[0].ask("cancel")
    product.finish(client, 1)
    session = product.inspect()
    assert (session["state"], session["cause"]["kind"]) == ("CANCELED", "canceled")


def test_a_job_that_is_too_large_is_refused_in_fluxs_words(tuolumne):
    done = product.run(
        {"resource": resource("llnl.tuolumne", nodes=9), "tasks": [{"command": "true"}]}, status=None
    )
    assert done.returncode != 0
    assert "unsatisfiable" in done.stdout + done.stderr
    assert "write" not in done.stdout + done.stderr


def test_gpus_that_flux_does_not_know_are_not_handed_out(site):
    site("llnl.tuolumne", hardware="cores=96 threads=2")
    document = {"resource": resource("llnl.tuolumne"), "tasks": [{"command": "true", "gpus_per_rank": 1}]}
    assert "Flux lists no GPU" in product.run(document, status=1).stderr


def test_a_machine_file_changes_and_drops_our_options(tuolumne):
    replaced = {"--setattr": None, "-o mpibind": "--env=BINDER={value}"}
    launch = {"replace_options": replaced, "options": ["--env=SITE=yes"], "worker_options": ["--quiet"]}
    machine = product.write({"extends": "llnl.tuolumne", "launch": launch}, "machine.yaml")
    task = {"name": "uneven", "command": f"{WHERE} $BINDER $SITE", "ranks": 3, "ranks_per_node": 2}
    done = run([task], machine=machine, nodes=3)["uneven"]
    assert lines(done) == [f"{line} off yes" for line in as_planned(done)]
    assert "alloc-bypass" not in launch_file(done, "launch.sh")
    assert "of its own" not in pilot_log()


def test_options_that_only_flux_run_can_act_on(tuolumne):
    done = run([{"name": "two", "command": "echo hi", "ranks": 2}], launcher_options=["--label-io"])["two"]
    assert lines(done) == ["0: hi", "1: hi"]
    assert "--label-io" in pilot_log()
    cause = run([{"name": "two", "command": "true", "ranks": 2}], 1, launcher_options=["--nonsense"])["two"][
        "cause"
    ]
    assert cause["kind"] == "launcher"
    assert "--nonsense" in cause["message"]


def test_the_submitter_needs_its_key_and_the_run_outlives_it(tuolumne):
    here = Path.cwd()
    first = f"((ENSEMBLE_ATTEMPT > 1)) || {{ echo >{here}/began; sleep 345; }}; {WHERE}"
    client = start([{"name": "two", "command": first, "ranks": 2, "ranks_per_node": 1, "retries": 1}])
    product.wait_for_file("began")
    (contact,) = Path("sessions").rglob("submitter.contact")
    assert contact.stat().st_mode & 0o077 == 0
    _, port, pid, key = contact.read_text().split()
    with socket.create_connection(("127.0.0.1", int(port))) as stranger:
        stranger.sendall(f"{'0' * len(key)}\0{os.getpid()} 1 2 3\0flux\0run\0true\0\0".encode())
        assert stranger.recv(100) == b"\n"
    psutil.Process(int(pid)).kill()
    product.finish(client)
    task = product.tasks()["two"]
    assert lines(task) == as_planned(task)


def test_flux_inside_slurm(inside_slurm):
    task = {"command": reporter(together=8), "ranks": 2, "gpus_per_rank": 1}
    single = task | {"ranks": 1}
    product.run(
        {"resource": inside_slurm, "tasks": [task | {"ranks": 3, "ranks_per_node": 2}, task, *3 * [single]]}
    )
    everyone = [line for task in product.inspect()["tasks"] for line in reports(task)]
    assert len({(line["host"], line["cuda"]) for line in everyone}) == 8
    assert len({(line["host"], line["cpus"]) for line in everyone}) == 8
    assert all(line["cuda"] == line["gpus"] for line in everyone)
    assert not product.processes()


def test_an_option_that_slurm_refuses_for_the_brokers_is_named(inside_slurm):
    refusal = "[[ $* != *pmi2* ]] || { echo 'srun: error: no --mpi=pmi2 here' >&2; exit 1; }"
    refusing = program("bin/srun", f'{refusal}; exec {shutil.which("srun")} "$@"')
    wanted = inside_slurm | {"setup": [f"PATH={Path(refusing).parent}:$PATH"]}
    said = product.run({"resource": wanted, "tasks": [{"command": "true", "ranks": 2}]}, status=1).stdout
    assert "no --mpi=pmi2 here" in said
    assert "replace_options" in said


if fluxbed.is_installed():  # The stand-in serves no PMI, and has no brokers on the other nodes.

    def test_inside_slurm_a_dead_node_gets_no_broker_and_a_lost_one_costs_an_attempt(own_slurm, monkeypatch):
        bed, here = own_slurm(4), Path.cwd()
        hold = f"echo >{here}/held; until [[ -e {here}/go ]]; do sleep 0.1; done"
        wanted = with_flux_on_the_nodes(monkeypatch) | {"nodes": 4, "setup": [hold]}
        wait = f"echo >{here}/on-$(hostname); until [[ -e {here}/resume ]]; do sleep 0.1; done"
        task = {"command": f"{wait}; {WHERE}", "ranks": 2, "ranks_per_node": 1, "cores_per_rank": 4}
        client = product.start(
            *product.COMMAND, "run", product.write({"resource": wanted, "tasks": 4 * [task]})
        )
        product.wait_for_file("held")
        bed.control("crash", "node2")
        Path("go").touch()
        product.wait_for_file("on-node4")
        bed.control("crash", "node4")
        Path("resume").touch()
        product.finish(client)
        for done in product.inspect()["tasks"]:
            assert lines(done) == as_planned(done) == ["0 node1", "1 node3"]

    @pytest.mark.parametrize("mpi", ["mpich", "openmpi"])
    @pytest.mark.parametrize("where", ["tuolumne", "inside_slurm"])
    def test_real_mpi_programs(request, allreduce, mpi, where):
        wanted = request.getfixturevalue(where)
        wanted = wanted if where == "inside_slurm" else resource("llnl.tuolumne", nodes=2)
        task = {"name": "sum", "command": str(allreduce(mpi)), "ranks": 3, "ranks_per_node": 2}
        product.run(
            {"resource": wanted, "tasks": [task, task | {"name": "abort", "arguments": ["7"]}]}, status=1
        )
        done, aborted = (product.tasks()[name] for name in ("sum", "abort"))
        assert lines(done) == [
            f"rank={n} size=3 sum=6 host={rank['node']}" for n, rank in enumerate(done["ranks"])
        ]
        assert (aborted["exit_code"], aborted["cause"]["kind"], aborted["cause"]["rank"]) == (7, "exit", 1)
