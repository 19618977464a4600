"""Pools under LSF, PBS and Flux."""

import os

import pytest

from tests.support import product
from tests.support.site_runs import meeting, resource
from tests.support.waiting import wait_for


@pytest.mark.parametrize("machine", ["ornl.summit", "anl.polaris", "llnl.tuolumne"])
def test_two_jobs_work_at_once_and_submit_the_next_with_no_client(site, machine):
    spool = site(machine)
    os.mkdir("arrived")
    document = {
        "resource": resource(machine, nodes=1),
        "pools": {"one": {}, "other": {}, "later": {}},
        "tasks": [
            {"name": "meet-1", "command": meeting(3), "ranks": 2, "pool": "one"},
            {"name": "meet-2", "command": meeting(3), "pool": "other"},
            {"name": "last", "command": "true", "after": "meet-*", "pool": "later"},
        ],
    }
    product.run(document, "--detach")
    wait_for(lambda: product.inspect()["state"] not in ("QUEUED", "RUNNING"), "the end of the session")
    found = product.inspect()
    assert found["state"] == "DONE", found["cause"]
    pools = {job["id"]: job["pool"] for job in found["jobs"]}
    assert [pools[task["job"]] for task in found["tasks"]] == ["one", "other", "later"]
    assert spool.wait_until_empty() == []
