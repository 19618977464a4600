"""One pilot serves the workers of a whole machine, or says what it lacks."""

import asyncio
import json
import resource
import subprocess
import sys
from pathlib import Path

import pytest

from ensemble.pilot.worker_connections import WorkerConnections
from tests.support import product
from tests.support.needs import need, unavailable

WORKERS = 10_000
# The worker's own handshake, from one process: 10,000 real workers would need 100 GB.
CROWD = f"""
import json
from ensemble.worker.link import connect

connections = []
for number in range({WORKERS}):
    connections.append(connection := connect("contact.json")[0])
    hello = {{"op": "hello", "names": [f"node{{number}}"], "probe": {{}}, "note": ""}}
    connection.sendall(json.dumps([hello]).encode() + b"\\n")
for connection in connections:
    with connection.makefile("rb") as stream:
        orders = (order for line in stream for order in json.loads(line.replace(b"\\0", b"")))
        stop = next(order for order in orders if order["op"] == "stop")
    connection.sendall(json.dumps([{{"op": "returned", "id": stop["id"]}}]).encode() + b"\\n")
"""
ROOM = """
import resource, sys
from ensemble.pilot.main import make_room_for

resource.setrlimit(resource.RLIMIT_NOFILE, (256, int(sys.argv[1])))
make_room_for(900)
print(resource.getrlimit(resource.RLIMIT_NOFILE)[0])
"""


@pytest.fixture
def descriptors():
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    try:
        resource.setrlimit(resource.RLIMIT_NOFILE, (WORKERS + 500, max(before[1], WORKERS + 500)))
    except (OSError, ValueError):
        unavailable(f"needs a limit of {WORKERS + 500} open files")
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, before)


def test_ten_thousand_workers_join_and_each_answers_its_own_order(descriptors, monkeypatch):
    monkeypatch.setenv("ENSEMBLE_NODE_TIMEOUT", "600")  # The crowd sends no heartbeats.
    nodes, heard, lost = [f"node{number}" for number in range(WORKERS)], {}, []

    async def scenario():
        connections = WorkerConnections(
            nodes,
            lambda arrivals: heard.update((node, news["id"]) for node, (news,) in arrivals),
            lost.append,
        )
        await connections.open(Path("contact.json"), remote=False)
        assert json.loads(Path("contact.json").read_text())["addresses"] == ["127.0.0.1"]
        crowd = product.start(sys.executable, "-c", CROWD)
        while connections.size < WORKERS and crowd.poll() is None:
            await asyncio.sleep(0.05)
        assert not lost
        connections.stop_admitting()
        for number, node in enumerate(nodes):
            connections.send(node, [{"op": "stop", "id": number}])
        await asyncio.to_thread(product.finish, crowd)
        while len(lost) < WORKERS:
            await asyncio.sleep(0.05)
        connections.close()

    asyncio.run(scenario())
    assert heard == {node: number for number, node in enumerate(nodes)}


def test_the_benchmark_runs_tasks_on_each_of_its_real_workers(tmp_path):
    need("unshare", root=True)
    options = ["--workers=3", "--tasks=12", "--idle-seconds=0.01", f"--json={tmp_path}/figures.json"]
    subprocess.run([sys.executable, "-m", "benchmarks.many_workers", *options], cwd=product.ROOT, check=True)
    figures = json.loads((tmp_path / "figures.json").read_text())
    assert 1 <= figures["fewest_on_a_node"] <= 4 <= figures["most_on_a_node"]


def test_a_low_limit_on_open_files_is_raised_or_named():
    assert int(product.finish(product.start(sys.executable, "-c", ROOM, 1024)).stdout) > 900
    refused = product.finish(product.start(sys.executable, "-c", ROOM, 512), None)
    assert "900 nodes need 1000 open files, and the limit is 512 (`ulimit -Hn`)" in refused.stderr
