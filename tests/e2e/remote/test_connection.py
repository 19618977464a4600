"""Logins, login shells, terminals, Ctrl-C and lost connections, with a real ssh and sshd."""

import contextlib
import fcntl
import json
import os
import select
import shutil
import signal
import subprocess
import sys
import termios
from pathlib import Path

import psutil
import pytest

from tests.support import product
from tests.support.needs import need
from tests.support.sshd import LAPTOP, PASSPHRASE, WITHOUT_LINUX, on, start_on
from tests.support.waiting import until, wait_for


def waiting_task():
    command = f"echo >{Path('began').absolute()}; {until('go')}; echo finished > out"
    return product.write({"name": "slow", "tasks": [{"command": command, "download_output_data": ["out"]}]})


def state(sshd):
    return product.inspect(next(sshd.copy_of("sessions").iterdir()))["state"]


def on_the_host(sshd):
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.environ().get("HOME") == str(sshd.home):
                found.append(process)
    return found


def cut(client):
    (ssh,) = psutil.Process(client.pid).children()
    ssh.kill()


class Terminal:
    """Runs a command with a terminal as its own."""

    def __init__(self, *arguments):
        self.screen, (self._master, own) = "", os.openpty()
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), own)

        def take_it():
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            fcntl.ioctl(0, termios.TIOCSCTTY, 0)

        self.process = subprocess.Popen(
            [*LAPTOP, *arguments],
            start_new_session=True,
            preexec_fn=take_it,  # noqa: PLW1509
            **streams,
        )
        os.close(own)

    def answer(self, text, keys):
        def is_shown():
            with contextlib.suppress(OSError):
                while select.select([self._master], [], [], 0)[0]:
                    self.screen += os.read(self._master, 65536).decode(errors="replace")
            assert text in self.screen or self.process.poll() in (None, 130), self.screen
            return text in self.screen

        wait_for(is_shown, f"{text!r} on the terminal")
        os.write(self._master, keys.encode()) if keys else os.close(self._master)


def test_ssh_asks_on_the_terminal_and_ctrl_c_cancels_the_run(sshd, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    terminal = Terminal("--on", "asking", "run", waiting_task())
    terminal.answer("continue connecting", "yes\n")
    terminal.answer("passphrase", f"{PASSPHRASE}\n")
    product.wait_for_file("began")
    terminal.answer("\x1b[", "\x03")  # The progress is drawn as for a terminal.
    terminal.answer("Next: ensemble --on asking", "")
    assert terminal.process.wait(60) in (130, -signal.SIGHUP, 128 + signal.SIGHUP)
    assert (state(sshd), sshd.logins()) == ("CANCELED", 1)
    assert PASSPHRASE not in terminal.screen


@pytest.mark.parametrize("host", ["behind-a-jump", "shared"])
def test_ctrl_c_gets_through_a_jump_host_and_a_shared_connection(sshd, host):
    try:
        client = start_on(host, "run", waiting_task())
        product.wait_for_file("began")
        os.killpg(client.pid, signal.SIGINT)
        assert "canceling the run" in product.finish(client, 130).stderr
        assert json.loads(on(host, "status", "--json").stdout)["state"] == "CANCELED"
        assert sshd.logins() == {"behind-a-jump": 4, "shared": 1}[host]
    finally:
        subprocess.run(["ssh", "-O", "exit", "shared"], capture_output=True, check=False)


def test_a_run_goes_on_without_the_connection_and_a_watch_does_not(sshd):
    client = start_on("cluster", "run", waiting_task())
    product.wait_for_file("began")
    cut(client)
    assert "To watch it: ensemble --on cluster status slow --watch" in product.finish(client, 255).stderr
    watcher = start_on("cluster", "status", "slow", "--watch", "--json")
    assert json.loads(watcher.stdout.readline())["state"] == "RUNNING"
    (watching,) = (each for each in on_the_host(sshd) if "--watch" in each.cmdline())
    watcher.send_signal(signal.SIGHUP)
    product.finish(watcher, 128 + signal.SIGHUP)
    wait_for(lambda: not watching.is_running(), "the watch to end on the host")
    Path("go").touch()
    wait_for(lambda: not on_the_host(sshd), "all to end on the host")
    assert on("cluster", "fetch", "slow").stdout == "out\n"
    assert Path("out").read_text() == "finished\n"


def test_a_transfer_that_is_cut_leaves_nothing_half_written(sshd):
    def cut_amid(folder, *arguments):
        client = start_on("cluster", *arguments)
        wait_for(
            lambda: any(each.stat().st_size > 2**20 for each in folder.glob(".partial-*")), "a large part"
        )
        cut(client)
        done = product.finish(client, 255)
        wait_for(lambda: not on_the_host(sshd), "the host's end to go")
        assert not list(folder.glob(".partial-*"))
        return done

    def huge(name):
        with open(name, "wb") as stream:
            stream.truncate(2**36)

    task = {"command": "echo 1 > a.out; echo 2 > z.out", "workdir": "{{here}}", "depends_on_files": ["z.in"]}
    huge("z.in")
    arrivals = sshd.home / "ensemble-remote/.ensemble/arrived"
    assert "Nothing has been started" in cut_amid(arrivals, "run", product.write({"tasks": [task]})).stderr
    assert os.listdir(sshd.copy_of()) == []
    Path("z.in").write_text("small")
    assert "Sending 1 file" in on("cluster", "run", "run.yaml").stderr

    huge(sshd.copy_of("z.out"))
    assert cut_amid(Path(), "fetch", "last").stdout == "a.out\n"
    assert not Path("z.out").exists()
    sshd.copy_of("z.out").write_text("2\n")
    assert on("cluster", "fetch", "last").stdout == "z.out\n"


@pytest.mark.parametrize("shell", ["tcsh", "fish"])
def test_other_login_shells_pass_any_command_on(sshd, shell, monkeypatch):
    if shell == "fish" and not shutil.which(shell):
        pytest.skip("needs fish, which CI does without")
    need(shell)
    sshd.set_profile(more="exec cat")  # As some do with the shell that they would rather have.
    odd = """a!b \\ \\\\ 'c' "d" $HOME é"""
    command = f"cat >~/seen <<<'{odd.replace(chr(39), '')}'\"'\"; {sys.executable} -m ensemble"
    monkeypatch.setenv("ENSEMBLE_REMOTE_COMMAND", command)
    assert json.loads(on(shell, "list", "--json").stdout) == []
    assert (sshd.home / "seen").read_text() == odd.replace("'", "") + "'\n"


def test_a_login_that_fails_and_an_ensemble_that_does_not_start_are_explained(sshd, monkeypatch):
    for host, words in {
        "locked-out": "ssh could not log in to locked-out",
        "stranger": "ssh does not know the key of stranger",
        "impostor": "is not the one that ssh knows",
    }.items():
        assert words in on(host, "list", status=2).stderr.splitlines()[-1]
    assert sshd.logins() == 0
    old = "import click; click.version_option('0.1.0', prog_name='ensemble')(click.group()(lambda: 0))()"
    for command, words in {
        "no-such-ensemble": "`no-such-ensemble` was not found on cluster",
        "false && ensemble": "did not start Ensemble (exit status 1)",
        f'python -c "{old}"': "(0.1.0) is too old for --on",
        r"printf '\0ensemble-remote 99 7.0\n'; true": "has Ensemble 7.0, which cannot work with",
    }.items():
        monkeypatch.setenv("ENSEMBLE_REMOTE_COMMAND", command)
        done = on("cluster", "list", status=2)
        assert done.stdout == "" and words in done.stderr.splitlines()[-1]


def test_mistakes_cost_no_login(sshd):
    Path("script.py").touch()
    for arguments, words in {
        ("-oProxyCommand=false", "list"): "is no host",
        ("cluster", "run", "script.py"): "`python script.py` there",
        ("cluster", "plan", "script.py", "--nodes", "2"): "is a Python script",
        ("cluster", "run", product.write("tasks:\n  - comand: x\n")): "error: run.yaml:2: ",
        ("cluster", "report", "last", "-o", "absent/page.html"): "there is no directory absent",
    }.items():
        assert words in on(*arguments, status=2).stderr
    assert "ensemble --on HOST fetch last" in product.ensemble("fetch", "last", status=2).stderr
    assert sshd.logins() == 0


def test_the_laptop_of_these_tests_lacks_what_only_linux_has():
    check = (
        "assert not (hasattr(os, 'sched_getaffinity') or hasattr(select, 'epoll')); open('/proc/self/stat')"
    )
    done = product.finish(product.start(sys.executable, "-c", WITHOUT_LINUX + check), 99)
    assert "only Linux has /proc/self/stat" in done.stderr
