"""Several jobs of one session, on a real PBS and a real Flux. Skipped where they are not installed."""

import json
import shlex
from pathlib import Path

import pytest

from tests.support import chains, fluxbed, pbsbed, product
from tests.support.batch_queues import queue_of
from tests.support.site_runs import meeting, resource
from tests.support.waiting import until, wait_for

MACHINES = {"pbs": "anl.polaris", "flux": "llnl.tuolumne"}


@pytest.fixture(params=MACHINES)
def system(request):
    if not {"pbs": pbsbed, "flux": fluxbed}[request.param].is_installed():
        pytest.skip(f"no real {request.param} is on PATH")
    return request.param


def waits(name, **more):
    return {"name": name, "command": f"echo up >{Path.cwd()}/{name}; {until('gate')}", **more}


def states(cluster):
    return [job.read()["state"] for job in cluster.live()]


def test_a_detached_run_goes_on_in_its_successor(site, system):
    cluster = site(MACHINES[system])
    job = resource(MACHINES[system], nodes=1, **({"queue": "capacity"} if system == "pbs" else {}))
    product.run({"resource": job, "max_allocations": 3, "tasks": [chains.waits_in(1)]}, "--detach")
    product.wait_for_file("attempt-1")
    wait_for(lambda: sorted(states(cluster)) == ["queued", "running"], "the successor")
    successor = json.loads(product.ensemble("status", "last", "--json").stdout)["successor"]
    chains.reach_the_walltime(1)
    assert cluster.wait_until_empty() == []
    assert chains.jobs() == [("FAILED", "walltime"), ("DONE", None)]
    assert product.tasks()["t"]["job"] == successor
    assert not chains.successors()


def test_cancel_ends_the_running_and_the_queued_job_of_a_session(request, site, system):
    cluster = site(MACHINES[system])
    job = resource(MACHINES[system], nodes=3, **({"queue": "capacity"} if system == "pbs" else {}))
    if system == "pbs":  # As on Polaris. The test bed would start both jobs on the same nodes.
        cluster.manage('set queue capacity max_run = "[u:PBS_GENERIC=1]"')
        request.addfinalizer(lambda: cluster.manage("unset queue capacity max_run"))
    tasks = [waits(pool, pool=pool, ranks=12, gpus_per_rank=1) for pool in ("one", "other")]
    product.run({"resource": job, "pools": {"one": {}, "other": {}}, "tasks": tasks}, "--detach")
    wait_for(lambda: Path("one").exists() or Path("other").exists(), "a task to start")
    wait_for(lambda: sorted(states(cluster)) == ["queued", "running"], "both jobs")
    product.ensemble("cancel", "last")
    assert cluster.wait_until_empty() == []
    assert (product.inspect()["state"], len(cluster.jobs())) == ("CANCELED", 2)
    assert [state for state, _ in chains.jobs()] == ["CANCELED", "CANCELED"]


def test_a_job_of_the_users_joins_a_session(request, system):
    queue = queue_of(system, request)
    whole = {"ranks": 4, "gpus_per_rank": 1}
    tasks = [waits("held", **whole), {"name": "opener", "command": f"touch {Path.cwd()}/gate", **whole}]
    document = {"resource": resource(MACHINES[system], nodes=1), "tasks": tasks}
    session = product.run(document, "--detach").stdout.strip()
    product.wait_for_file("held")
    joined = queue.submit(f"{shlex.join([*product.COMMAND, 'join', session])}; echo $? >status", nodes=1)
    assert product.wait_for_file("status") == "0\n"
    assert queue.site.wait_until_empty() == []
    assert (product.inspect()["state"], product.tasks()["opener"]["job"]) == ("DONE", joined.id)


def test_two_jobs_work_at_once_on_parts_of_nodes(site, system):
    machine = {"pbs": "ncar.derecho_gpu", "flux": "llnl.tuolumne"}[system]
    cluster = site(machine)
    Path("arrived").mkdir()
    job = resource(machine, exclusive=False, cpus=2, **({"queue": "develop"} if system == "pbs" else {}))
    tasks = [{"name": pool, "command": meeting(2), "pool": pool} for pool in ("one", "other")]
    product.run({"resource": job, "pools": {"one": {}, "other": {}}, "tasks": tasks})
    one, other = product.tasks().values()
    assert one["job"] != other["job"]
    assert cluster.wait_until_empty() == []
