"""Logs in to the host with the user's own ssh, once, and starts Ensemble's other end there.

Ssh asks its questions on the terminal itself, so no password passes through here. It gets no option that is about
keys, hosts or logins.
"""

import contextlib
import os
import re
import select
import signal
import subprocess
import threading
import time
from functools import cached_property
from shlex import quote
from typing import BinaryIO, cast

from ensemble import __version__
from ensemble.client.remote import messages
from ensemble.client.remote.channel import Channel
from ensemble.exceptions import Refused

LOGIN_SECONDS = 300.0
"""How long a login may take, with all that the user has to type."""
SILENCE_SECONDS = 60.0
COMMAND_VARIABLE = "ENSEMBLE_REMOTE_COMMAND"
_VARIABLES = (
    "ENSEMBLE_REMOTE_DIRECTORY", "ENSEMBLE_REHEARSE", "ENSEMBLE_NODE_TIMEOUT", "RADICAL_SAGA_SMT", "NO_COLOR",
    "FORCE_COLOR", "TERM", "COLUMNS",
)  # fmt: skip
"""These go along. The others of Ensemble's hold passwords, or paths of this computer."""
_CLOSING_SECONDS = 2
_KEPT_BYTES = 2**16
_SSH_FAILED = 255
# Sites put the batch system and `module` into the profile, which ssh does not run for a command. It must neither read
# from the connection nor write into it. If it ends the shell, as `exec zsh` does, a plain shell has a go.
_WITH_PROFILE = 'export _ens_path="$PATH"; exec 3<&0 4>&1 </dev/null >&2; bash -lc "$1" && bash -c "$1"'
# Debian's profile forgets the PATH that the user's own shell has set.
_START = "PATH=$PATH:$_ens_path; unset _ens_path; exec <&3 >&4 3<&- 4>&-; {command} {arguments} && (exit 97)"


class Connection:
    """Stands for the one login of a command, which is made when `channel` is first used."""

    def __init__(self, host: str) -> None:
        if not host or host.startswith("-") or not host.isprintable() or " " in host:
            raise Refused(
                f"--on: {host!r} is no host. Give what you would give ssh: a name from its configuration, or "
                "USER@HOST. Options belong in ~/.ssh/config."
            )
        self.host = host
        self.program = f"ensemble --on {quote(host)}"
        """How the user starts a command there."""
        try:
            self.directory = os.getcwd()
        except OSError:
            raise Refused("the current directory is gone. Change to another.") from None
        self._environment = dict(os.environ)
        self._command = self._environment.get(COMMAND_VARIABLE, "").strip().rstrip(";") or "ensemble"
        if not self._command.replace("\t", " ").isprintable():
            raise Refused(f"{COMMAND_VARIABLE} has to be one line. Put `;` or `&&` between its commands.")
        self._stack = contextlib.ExitStack()
        self._complaints = b""
        """The end of ssh's stderr."""

    def __enter__(self) -> "Connection":
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    @cached_property
    def channel(self) -> Channel:
        ssh = self._start_ssh()
        assert ssh.stdin and ssh.stdout and ssh.stderr, "it was started with pipes"
        copier = threading.Thread(target=self._copy_stderr, args=(ssh.stderr.fileno(),), daemon=True)
        copier.start()
        self._stack.callback(copier.join, 0.2)  # A ControlMaster that stays behind may keep that pipe open.
        self._stack.callback(_stop, ssh)
        printed, greeting, rest = self._await_greeting(ssh, ssh.stdout.fileno())
        _show_lines(printed)
        if greeting is None:
            _wait(ssh)
            copier.join(1)
            raise Refused(self._why_not_started(ssh.returncode, printed))
        channel = Channel(ssh.stdout.fileno(), cast(BinaryIO, ssh.stdin), SILENCE_SECONDS, rest)
        self._stack.callback(_wait, ssh)
        self._stack.callback(channel.close)
        protocol, _, version = greeting.partition(" ")
        if protocol != str(messages.PROTOCOL):
            raise Refused(
                f"{self.host} has Ensemble {version}, which cannot work with the {__version__} here. Install the "
                "same release in both places."
            )
        variables = {name: value for name in _VARIABLES if (value := self._environment.get(name))}
        channel.send(messages.Enter(self.directory, variables))
        return channel

    def _start_ssh(self) -> "subprocess.Popen[bytes]":
        start = _START.format(command=self._command, arguments=" ".join(messages.ARGUMENTS))
        remote = f"exec /bin/sh -c {_for_any_shell(_WITH_PROFILE)} ensemble {_for_any_shell(start)}"
        try:
            return subprocess.Popen(
                # A terminal or a RemoteCommand that the configuration asks for is meant for a person's login.
                ("ssh", "-T", "-o", "RemoteCommand=none", "--", self.host, remote),
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                env=self._environment,
                preexec_fn=_deaf_to_ctrl_c,  # noqa: PLW1509
            )
        except OSError as error:
            raise Refused(f"cannot start ssh: {error.strerror}. Install OpenSSH's client.") from None

    def _await_greeting(
        self, ssh: "subprocess.Popen[bytes]", reading: int
    ) -> tuple[bytes, str | None, bytes]:
        """Returns what comes before the greeting, its line, and what follows. The line is None if ssh ends first."""
        seen, deadline = b"", time.monotonic() + LOGIN_SECONDS
        while time.monotonic() < deadline:
            has_ended = ssh.poll() is not None
            if select.select([reading], [], [], 0.25)[0]:
                seen = seen[-_KEPT_BYTES:] + (data := os.read(reading, _KEPT_BYTES))
                has_ended = not data
            printed, _, after = seen.partition(messages.GREETING)
            line, is_whole, rest = after.partition(b"\n")
            if is_whole or has_ended:
                return printed, line.decode(errors="replace") if is_whole else None, rest
        _show_lines(seen)
        raise Refused(
            f"Ensemble has not answered from {self.host} within {LOGIN_SECONDS:g} s. Check that "
            f"`ssh {quote(self.host)} true` returns; a login script may be waiting for input."
        )

    def _copy_stderr(self, reading: int) -> None:
        with contextlib.suppress(OSError):
            while data := os.read(reading, _KEPT_BYTES):
                self._complaints = self._complaints[-_KEPT_BYTES:] + data
                _show(data)

    def _why_not_started(self, status: int | None, printed: bytes) -> str:
        host, login = self.host, f"`ssh {quote(self.host)}`"
        if status == _SSH_FAILED:
            if b"IDENTIFICATION HAS CHANGED" in self._complaints:
                return (
                    f"the key of {host} is not the one that ssh knows. Ask the site whether it has changed."
                )
            if b"Host key verification failed" in self._complaints:
                return (
                    f"ssh does not know the key of {host}. Log in once with {login} in a terminal, and compare "
                    "the fingerprint with the one that the site publishes."
                )
            return f"ssh could not log in to {host}; its reason is above. Check that {login} works."
        if old := re.search(rb"ensemble, version (\S+)", printed):
            return (
                f"the Ensemble on {host} ({old[1].decode(errors='replace')}) is too old for --on. Upgrade it "
                f"there, or set {COMMAND_VARIABLE} to a newer one."
            )
        what = "was not found" if status == 127 else f"did not start Ensemble (exit status {status})"
        return (
            f"`{self._command}` {what} on {host}. Install Ensemble there, and set {COMMAND_VARIABLE} here to what "
            "starts it, such as '~/venv/bin/ensemble' or 'module load python && ensemble'."
        )


def _for_any_shell(text: str) -> str:
    """Quotes one line for a login shell, which may be csh or fish. Those read `!` or `\\` even in single quotes."""
    return "'" + re.sub(r"['\\!]", r"'\\\g<0>'", text) + "'"


def _deaf_to_ctrl_c() -> None:
    """Keeps ssh alive through Ctrl-C, which it has to carry to the host. It needs the terminal, and so gets that too.

    A shell that starts a ProxyCommand may unblock the signal, and a ControlMaster's client catches an ignored one.
    """
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])


def _show(data: bytes) -> None:
    with contextlib.suppress(OSError):
        while data:
            data = data[os.write(2, data) :]


def _show_lines(data: bytes) -> None:
    _show(data and data.removesuffix(b"\n") + b"\n")


def _wait(ssh: "subprocess.Popen[bytes]") -> None:
    with contextlib.suppress(subprocess.TimeoutExpired):
        ssh.wait(_CLOSING_SECONDS)


def _stop(ssh: "subprocess.Popen[bytes]") -> None:
    ssh.terminate()  # At a prompt, it then gives the terminal its echo back.
    _wait(ssh)
    ssh.kill()
    ssh.wait()
