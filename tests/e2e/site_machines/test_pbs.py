"""What is particular to PBS: on a real one where it is installed, and otherwise on the stand-ins."""

import os
import sys
from pathlib import Path

import pytest

from tests.support import product
from tests.support.needs import need
from tests.support.site_runs import resource
from tests.support.standins.sites import PROGRAMS
from tests.support.waiting import until, wait_for

MPIRUN = {"openmpi": "mpirun.openmpi", "mpich": "mpiexec.hydra"}


@pytest.fixture
def cluster(site, monkeypatch):
    """`cluster(mpi)` gives a PBS site with that real MPI, and a resource description of three of its nodes."""

    def log_in(mpi):
        need(MPIRUN[mpi])
        pbs = site("anl.polaris")
        if not pbs.is_real:
            for name in ("OMPI_MCA_plm_rsh_agent", "HYDRA_LAUNCHER_EXEC"):
                monkeypatch.setenv(name, str(PROGRAMS / "remote_shell"))
            monkeypatch.setenv("HYDRA_LAUNCHER", "rsh")
            monkeypatch.setenv("OMPI_MCA_plm_rsh_no_tree_spawn", "1")
            monkeypatch.setenv("OMPI_MCA_btl", "self,tcp")
            monkeypatch.setenv("OMPI_MCA_btl_tcp_if_include", "lo")
            monkeypatch.setenv("OMPI_MCA_oob_tcp_if_include", "lo")
        machine = {
            "batch": {"system": "pbs", "queue": "debug", "options": ["-l filesystems=home"]},
            "launch": {"method": "mpirun", "command": MPIRUN[mpi]},
            "node": {"cores_per_socket": 2},
        }
        return pbs, resource(product.write(machine, "cluster.yaml"), nodes=3)

    return log_in


def nodes(task):
    return {rank["node"].split(".")[0] for rank in task["ranks"]}


@pytest.mark.parametrize(("umask", "mode"), [(0o002, 0o664), (0o027, 0o640)])
def test_results_have_the_users_umask(site, umask, mode):
    site("anl.polaris")
    tasks = [{"command": "touch result.$ENSEMBLE_RANK", "ranks": n, "ranks_per_node": 1} for n in (1, 2)]
    document = product.write({"resource": resource("anl.polaris", nodes=2), "tasks": tasks})
    product.ensemble("run", document, umask=umask)
    files = [*Path("sessions").rglob("result.*"), *Path("sessions").glob("*/pilot.log")]
    assert [file.stat().st_mode & 0o777 for file in files] == 4 * [mode]


def test_the_environment_arrives_whole_without_dash_capital_v_and_on_no_disk(site, monkeypatch):
    site("anl.polaris")
    awkward = {"LINES_": 'a,b "c" \\ \n$d\t\x1b[1m é', "NUMBER": "007", "LONG": os.urandom(40_000).hex()}
    for name, value in (awkward | {"BOTH": "the shell's"}).items():
        monkeypatch.setenv(name, value)
    wanted = resource("anl.polaris", batch_options=["-v BOTH=option,MORE=1"])
    task = {"command": 'printf %s "$LINES_|$NUMBER|${#LONG}|$BOTH|$MORE"'}
    product.run({"resource": wanted, "tasks": [task]})
    assert product.output(product.inspect()["tasks"][0]) == f"{awkward['LINES_']}|007|80000|option|1"
    (script,) = Path("sessions").glob("*/job.sh")
    assert "#PBS -V" not in script.read_text()
    files = [file for file in Path("sessions").rglob("*") if file.is_file()]
    assert not [file for file in files if awkward["LONG"][:64].encode() in file.read_bytes()]


def test_an_environment_that_cannot_travel_is_refused(site, monkeypatch):
    pbs = site("anl.polaris")
    for name in ("BLOB_A", "BLOB_B"):
        monkeypatch.setenv(name, os.urandom(50_000).hex())
    done = product.run({"resource": resource("anl.polaris"), "tasks": [{"command": "true"}]}, status=2)
    assert "too large for a PBS job" in done.stderr and "BLOB_A, BLOB_B" in done.stderr
    assert not pbs.jobs()


def test_a_socket_fits_into_a_ranks_tmpdir(site):
    site("anl.polaris")
    command = f"{sys.executable} -c 'import multiprocessing; multiprocessing.Manager().shutdown()'"
    product.run(
        {"resource": resource("anl.polaris"), "tasks": [{"command": command, "ranks": n} for n in (1, 2)]}
    )


def test_a_tmpdir_of_the_users_own_is_kept(site):
    site("anl.polaris")
    wanted = resource("anl.polaris", setup=[f"export TMPDIR={Path.cwd()}"])
    product.run({"resource": wanted, "tasks": [{"command": "echo $TMPDIR"}]})
    assert product.output(product.inspect()["tasks"][0]).startswith(f"{Path.cwd()}/")


def test_qdel_in_the_queue_of_a_server_without_history(site):
    pbs = site("anl.polaris", history=False)
    pbs.switch("hold")
    document = product.write({"resource": resource("anl.polaris"), "tasks": [{"command": "true"}]})
    client = product.start(*product.COMMAND, "run", document)
    wait_for(pbs.live, "the job to be queued")[0].ask("cancel")
    assert "canceled" in product.finish(client, 1).stdout
    session = product.inspect()
    assert (session["state"], session["cause"]["kind"]) == ("CANCELED", "canceled")


def test_qdel_while_a_setup_line_runs(site):
    pbs = site("anl.polaris")
    wanted = resource("anl.polaris", setup=["echo >began; sleep 100"])
    client = product.start(
        *product.COMMAND, "run", product.write({"resource": wanted, "tasks": [{"command": "true"}]})
    )
    product.wait_for_file("began")
    pbs.live()[0].ask("cancel")
    product.finish(client, 1)
    assert product.inspect()["cause"]["kind"] == "canceled"


def test_a_node_that_failed_at_the_jobs_start_is_left_out_and_one_that_is_only_drained_is_not(site):
    pbs = site("anl.polaris")
    setup = [f"echo $PBS_JOBID $(cat $PBS_NODEFILE) >job; {until('go')}"]
    wanted = resource("anl.polaris", nodes=3, queue="debug-scaling", setup=setup)
    tasks = [{"command": "true", "ranks": 2, "ranks_per_node": 1}]
    client = product.start(*product.COMMAND, "run", product.write({"resource": wanted, "tasks": tasks}))
    job, *hosts = product.wait_for_file("job").split()
    first, faulted, drained = (host.split(".")[0] for host in hosts)
    pbs.take_offline(faulted, f"job startup aborted (jobid: {job})")
    pbs.take_offline(drained, f"new firmware after 9{job}")
    Path("go").touch()
    said = product.finish(client).stderr
    assert f"Left out 1 node that had failed: {hosts[1]} (" in said and "job startup aborted" in said
    assert nodes(product.inspect()["tasks"][0]) == {first, drained}


@pytest.mark.parametrize("mpi", MPIRUN)
def test_a_real_mpi_program_and_the_environment_on_every_node(cluster, allreduce, mpi):
    pbs, wanted = cluster(mpi)
    say = 'echo "$(hostname) $FROM_SETUP"'
    tasks = [
        {"name": "across", "command": f"{allreduce(mpi)} && {say}", "ranks": 3, "ranks_per_node": 1},
        *({"name": f"single{n}", "command": f"{say}; {until('go')}", "cores_per_rank": 2} for n in range(3)),
    ]
    document = {"resource": wanted | {"setup": ["export FROM_SETUP='a b'"]}, "tasks": tasks}
    client = product.start(*product.COMMAND, "run", product.write(document))
    wait_for(
        lambda: sum(bool(file.read_text()) for file in Path("sessions").rglob("task.*.out")) == 4, "all tasks"
    )
    Path("go").touch()
    product.finish(client)
    ran = product.tasks()
    across = product.output(ran.pop("across"))
    assert across.count("size=3 sum=6") == across.count(" a b\n") == 3
    assert sorted(map(product.output, ran.values())) == [f"cn{n} a b\n" for n in (1, 2, 3)]
    assert pbs.wait_until_empty() == []


@pytest.mark.parametrize("launcher", ["openmpi", "pals"])
def test_the_run_goes_on_when_one_of_three_nodes_is_lost(site, cluster, launcher):
    if launcher == "pals":
        # The stand-in of PALS keeps all ranks on one host, so a real node's crash would reach none.
        pbs, wanted, cores = site("anl.polaris", pretended=True), resource("anl.polaris", nodes=3), 32
    else:
        (pbs, wanted), cores = cluster(launcher), 2
    task = {"command": f"echo >{Path.cwd()}/$(hostname); {until('go')}", "cores_per_rank": cores}
    after = {"name": "after", "command": "true", "ranks": 2, "ranks_per_node": 1}
    stages = [{"tasks": 3 * [task]}, {"tasks": [after]}]
    client = product.start(*product.COMMAND, "run", product.write({"resource": wanted, "stages": stages}))
    for number in (1, 2, 3):
        product.wait_for_file(f"cn{number}")
    pbs.crash("cn2")
    Path("go").touch()
    assert "was lost" in product.finish(client).stderr
    tasks = product.inspect()["tasks"]
    assert sorted(task["attempts"] for task in tasks) == [1, 1, 1, 2]
    assert set().union(*map(nodes, tasks)) == {"cn1", "cn3"}


def test_the_loss_of_the_pilots_node_is_named(cluster):
    pbs, wanted = cluster("openmpi")
    if not pbs.is_real:
        pytest.skip("only a real PBS notices that a job's first node is gone")
    document = {
        "resource": wanted | {"nodes": 1},
        "tasks": [{"command": f"hostname >{Path.cwd()}/first; sleep 200"}],
    }
    client = product.start(*product.COMMAND, "run", product.write(document))
    pbs.crash(product.wait_for_file("first").strip())
    product.finish(client, 1)
    assert product.inspect()["cause"]["kind"] == "node_lost"


def test_a_job_on_a_shared_node_uses_only_the_gpus_that_pbs_lists(site):
    site("ncar.derecho_gpu", pretended=True)
    shared = resource("ncar.derecho_gpu", queue="develop", exclusive=False, cpus=2, gpus=2)
    task = {"command": "echo $CUDA_VISIBLE_DEVICES", "gpus_per_rank": 1}
    done = product.run({"resource": shared, "tasks": [task | {"ranks": 2}, task, task]})
    assert "tasks keep to 2 cores by count, unpinned" in " ".join(done.stderr.split())
    listed = {"GPU-4101-0", "GPU-4101-1"}
    first, *others = (set(product.output(task).split()) for task in product.inspect()["tasks"])
    assert first == listed
    assert all(len(each) == 1 and each <= listed for each in others)
