"""The pilot and a worker each prove that they know the secret before the other reads a message."""

import asyncio
import json
import socket
import stat
import sys
from pathlib import Path

from ensemble.pilot.worker_connections import HEAD, WorkerConnections
from ensemble.session import snapshot
from ensemble.session.directory import Session
from ensemble.worker import protocol
from tests.support import product
from tests.support.waiting import wait_for

WORKER = "import sys; from ensemble.worker.main import main; sys.exit(main(sys.argv[1:]))"


def test_a_client_without_the_secret_is_dropped_and_a_worker_still_joins(caplog):
    async def scenario():
        heard = []
        connections = WorkerConnections(["n1"], heard.append, heard.append)
        await connections.open(Path("contact.json"), remote=False)
        assert stat.S_IMODE(Path("contact.json").stat().st_mode) == 0o600
        contact = json.loads(Path("contact.json").read_text())
        assert contact["addresses"] == ["127.0.0.1"]

        reader, writer = await asyncio.open_connection("127.0.0.1", contact["port"])
        challenge = await reader.readexactly(protocol.CHALLENGE_BYTES)
        own = bytes(protocol.CHALLENGE_BYTES)
        writer.write(own + protocol.proof(b"another secret", "worker", challenge, own))
        assert await reader.read() == b""
        writer.close()
        assert (connections.probes, heard) == ({}, [])

        worker = product.start(sys.executable, "-c", WORKER, "contact.json", "head")
        while not connections.has(HEAD):
            await asyncio.sleep(0.01)
        connections.close()
        await asyncio.to_thread(product.finish, worker)

    asyncio.run(scenario())
    assert "does not know the secret" in caplog.text


def test_a_worker_obeys_no_pilot_without_the_secret():
    with socket.create_server(("127.0.0.1", 0)) as server:
        contact = {"addresses": ["127.0.0.1"], "port": server.getsockname()[1], "secret": "ab" * 32}
        Path("contact.json").write_text(json.dumps(contact))
        worker = product.start(sys.executable, "-c", WORKER, "contact.json", "head")
        try:
            with server.accept()[0] as connection:
                connection.sendall(bytes(protocol.CHALLENGE_BYTES))
                answer = connection.recv(protocol.CHALLENGE_BYTES + protocol.PROOF_BYTES, socket.MSG_WAITALL)
                # The worker's own proof, sent back, must not pass for the pilot's.
                connection.sendall(answer[protocol.CHALLENGE_BYTES :])
                assert connection.recv(1) == b""
        finally:
            worker.kill()
            worker.communicate()


def test_the_secret_is_gone_once_the_workers_have_joined():
    product.run({"tasks": [{"command": 'ls "$SHARED"/../jobs/1'}]})
    secret = Session(Path()).job_files("jobs/1").contact
    assert secret.name not in product.output(product.inspect()["tasks"][0])


def test_a_pilot_that_refuses_to_start_leaves_no_worker():
    product.run({"tasks": [{"command": "true"}]})
    session = next(Path("sessions").glob("*/job.sh")).parent.resolve()
    # The worker shares the pilot's output, so this returns only when both have ended.
    again = product.finish(product.start(*snapshot.command(session / "ensemble.pyz", "pilot", session, 1)), 1)
    assert again.stderr.endswith("this session has been run, or closed, already\n")
    wait_for(lambda: not product.processes(), "the end of the worker")
