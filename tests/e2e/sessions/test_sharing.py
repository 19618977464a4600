"""A second user can read a shared session, and nothing more. That user is a process with another uid."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from ensemble.journal.disk import DISK
from ensemble.session import sharing
from ensemble.session.directory import Session
from tests.support import product
from tests.support.needs import need
from tests.support.waiting import until, wait_for

COLLEAGUE, GROUP = 61001, 61000
# The interpreter may lie where only root can read it, so all is imported before the user changes.
AS_A_COLLEAGUE = f"""
import contextlib, io, json, os, sys
import ensemble.cli, ensemble.client.resume, ensemble.client.yaml_request, ensemble.client.heartbeat
import ensemble.session.salvage, ensemble.session.sharing, ensemble.views.export, ensemble.views.inspect
import ensemble.views.selection, ensemble.views.status, ensemble.views.watch, psutil
os.setgroups([{GROUP}]); os.setgid({COLLEAGUE}); os.setuid({COLLEAGUE})
said = []
for command in sys.argv[1:]:
    sys.argv = ["ensemble", *command.split()]
    with contextlib.redirect_stdout(text := io.StringIO()), contextlib.redirect_stderr(text):
        with contextlib.suppress(SystemExit):
            ensemble.cli.main()
    said.append(text.getvalue())
print(json.dumps(said))
"""


@pytest.fixture
def project(monkeypatch):
    """A group's folder, as sites make them."""
    need("unshare", root=True)
    folder = Path(tempfile.mkdtemp())
    os.chown(folder, -1, GROUP)
    folder.chmod(0o2770)
    monkeypatch.chdir(folder)
    before = os.umask(0o002)
    yield folder
    os.umask(before)
    shutil.rmtree(folder)


def colleague(*commands, within=()):
    return json.loads(
        product.finish(product.start(*within, sys.executable, "-c", AS_A_COLLEAGUE, *commands)).stdout
    )


def found(session, *tests):
    """The names in a session for which `find`, as the colleague, finds the tests true."""
    argv = ["find", session, "!", "-type", "l", *tests, "-printf", "%f\n"]
    done = subprocess.run(
        argv,
        user=COLLEAGUE,
        group=COLLEAGUE,
        extra_groups=[GROUP],
        capture_output=True,
        text=True,
        check=False,
    )
    return set(done.stdout.split())


def test_a_colleague_reads_a_live_session_and_what_it_writes_later(project):
    Path("deck").mkdir()
    Path("deck/run.sh").write_text("")
    first = f"echo early; (umask 077; touch token); echo >{project}/up; {until('go')}"
    second = {
        "name": "second",
        "command": "echo late; chmod 777 .; test -e $SHARED/mended",
        "upload_input_data": ["deck"],
    }
    stages = [{"tasks": [{"name": "first", "command": first}]}, {"tasks": [second]}]
    client = product.start(*product.COMMAND, "run", product.write({"stages": stages}))
    try:
        product.wait_for_file("up")
        (session,) = Path("sessions").absolute().iterdir()
        *refusals, listed = colleague("status", f"inspect {session}", "inspect run", "list")
        assert all(
            "belongs to root, and is private" in each and "ensemble share" in each for each in refusals
        )
        assert "1 private session" in listed

        assert "no group 'nosuch'" in product.ensemble("share", "last", "nosuch", status=2).stderr
        assert f"chmod +t {project}\n" in product.ensemble("share", "last", GROUP).stderr
        wait_for(lambda: product.tasks()["first"]["state"] == "RUNNING", "the start to be committed")
        # In a namespace of its own the pilot is out of sight, as on a host that hides others' processes.
        hidden = ("unshare", "--pid", "--fork", "--mount-proc")
        status, task, *refusals = colleague(
            "status", "inspect last first", "cancel last", "resume last", f"share last {GROUP}", within=hidden
        )
        assert "RUNNING: 0 of 2" in status and "| early" in task
        assert all("belongs to root, and you can only read it" in each for each in refusals)
    finally:
        Path("go").touch()
    product.finish(client, 1)
    assert "Only root can resume it" in colleague("inspect last")[0]

    (session / "sandbox/mended").touch()
    product.ensemble("resume", "last", "--retry-failed")
    assert found(session, "-writable") == set()
    assert found(session, "!", "-readable") == {"token", "job.sh"}
    assert {"inbox", "ensemble.pyz", "run.sh", "2"} <= found(session, "-readable")
    subprocess.run(["cp", "-r", session, "copy"], check=True)
    product.ensemble("resume", "copy")
    assert found("copy", "-readable") == set()
    session.chmod(0o700)
    assert found(session, "-readable") == set()


@pytest.mark.parametrize("umask", [0o002, 0o077])
def test_the_workers_secret_stays_private(project, umask):
    os.umask(umask)
    session = Session(project / "session")
    contact = session.job_files("jobs/1").contact
    contact.parent.mkdir(parents=True)
    session.config_file.touch()
    DISK.write_whole(contact, b"secret", mode=0o600)
    sharing.share(session, str(GROUP))
    DISK.write_whole(contact.with_name("later"), b"secret", mode=0o600)
    assert found(session.directory, "!", "-readable") == {contact.name, "later"}
    assert found(session.directory, "-writable") == set()
