"""Messages pass whole and in order, however the connection cuts them, and only a plain success is typed as one."""

import asyncio
import json

import pytest

from ensemble.pilot.worker_connections import WorkerConnections
from ensemble.pilot.worker_news import NewsLines, Success
from ensemble.worker import protocol
from ensemble.worker.link import connect

ENDED = {"op": "ended", "id": 7, "status": 0, "report": "", "stderr": "", "usage": [0.5, 12.0]}
HELLO = {"op": "hello", "names": ["n1"], "probe": {}, "note": ""}
PORTS = {"op": "ports", "taken": [20001]}


def line(*messages):
    return json.dumps(messages).encode() + b"\n"


@pytest.mark.parametrize("more", [{}, {"successor": 8, "seconds": 0.1, "outcome": "x"}, {"findings": {}}])
def test_a_success_loses_nothing_by_its_type(more):
    (success,) = NewsLines().feed(line(ENDED | more))
    assert json.loads(json.dumps(success.as_message())) == ENDED | more


@pytest.mark.parametrize(
    "remark",
    [
        {"status": 1},
        {"status": None},
        {"report": "unpinned"},
        {"stderr": "no file \udce9"},
        {"full": "No space left on device"},
        {"stuck": True},
        {"interrupted": True},
        {"op": "cleaned_up"},
    ],
)
def test_an_end_with_any_remark_is_no_plain_success(remark):
    before, other, after = NewsLines().feed(line(ENDED, ENDED | remark, ENDED))
    assert (type(before), other, type(after)) == (Success, ENDED | remark, Success)


def test_more_than_a_connection_holds_passes_both_ways_before_the_loss_is_reported(tmp_path):
    orders = [{"op": "refresh", "number": n, "directories": ["d" * 100_000]} for n in range(100)]
    failed = ENDED | {"status": 1, "stderr": "e" * 300_000}
    contact, heard = tmp_path / "contact.json", []

    def join():
        connection = connect(str(contact))[0]
        connection.sendall(line(HELLO) + b"\0" + line(PORTS))
        return connection

    def answer(connection):
        lines, received = protocol.Lines(), []
        with connection:
            while len(received) <= len(orders):
                received += lines.feed(connection.recv(2**20))
            connection.sendall(line(failed))
        return received

    async def scenario():
        lost = asyncio.Event()
        connections = WorkerConnections(["n1"], heard.extend, lambda _: lost.set())
        await connections.open(contact, remote=False)
        connection = await asyncio.to_thread(join)
        while not connections.has("n1"):
            await asyncio.sleep(0.001)
        connections.stop_admitting()
        for order in orders:
            connections.send("n1", [order])
        received = await asyncio.to_thread(answer, connection)
        await lost.wait()
        connections.close()
        return received

    assert asyncio.run(scenario())[1:] == orders
    assert heard == [("n1", [PORTS]), ("n1", [failed])]
