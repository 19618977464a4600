"""A real sshd on loopback, with keys, settings and a home of its own, and a laptop that has nothing of Linux's."""

import contextlib
import getpass
import os
import shlex
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import psutil

from tests.support import product
from tests.support.needs import need, unavailable
from tests.support.servers import HOST, Server, free_ports

WITHOUT_LINUX = """
import fcntl, os, resource, select, signal, sys, time

for module, starts in (
    (os, ("sched_", "pidfd_", "memfd_", "eventfd", "timerfd_", "posix_fa", "getxattr", "setxattr", "listxattr",
          "removexattr", "pipe2", "splice", "copy_file_range", "fdatasync", "getrandom", "unshare", "setns", "waitid",
          "getres", "setres", "O_PATH", "O_TMPFILE", "O_DIRECT", "O_NOATIME", "O_LARGEFILE", "P_PIDFD")),
    (select, ("epoll", "EPOLL", "POLLRDHUP")),
    (signal, ("SIGRT", "SIGPWR", "SIGSTKFLT", "SIGPOLL", "SIGCLD", "sigwaitinfo", "sigtimedwait", "pidfd_")),
    (fcntl, ("F_SETPIPE", "F_GETPIPE", "F_OFD", "F_NOTIFY", "F_ADD_SEALS", "FICLONE")),
    (resource, ("prlimit", "RUSAGE_THREAD", "RLIMIT_RT", "RLIMIT_NICE", "RLIMIT_MSGQUEUE", "RLIMIT_SIGPENDING")),
    (time, ("CLOCK_BOOTTIME", "CLOCK_TAI")),
):
    for name in dir(module):
        if name.startswith(starts) and name != "O_DIRECTORY":
            delattr(module, name)


def refuse_linux_paths(event, arguments):
    if event in ("open", "os.listdir", "os.scandir") and str(arguments[0]).startswith(("/proc", "/sys")):
        os.write(2, f"only Linux has {arguments[0]}\\n".encode())
        os._exit(99)  # The product could catch an exception.


sys.addaudithook(refuse_linux_paths)
"""
LAPTOP = (sys.executable, "-c", WITHOUT_LINUX + "from ensemble.__main__ import main\nmain()")
PASSPHRASE = "second factor"
GREETING = "Welcome. The cluster is down on Monday."

# Every name leads to this server.
_CLIENT = """
Host behind-a-jump
    ProxyJump cluster
    RequestTTY force
    RemoteCommand tmux attach
Host stranger
    UserKnownHostsFile {directory}/no_hosts
Host impostor
    UserKnownHostsFile {directory}/wrong_hosts
Host locked-out
    IdentityFile {directory}/host
Host asking
    IdentityFile {directory}/asking
    UserKnownHostsFile {directory}/new_hosts
    BatchMode no
Host shared
    ControlMaster auto
    ControlPath {sockets}/master
    ControlPersist 60
Host tcsh fish
    IdentityFile {directory}/%n
Host * !locked-out !asking !tcsh !fish
    IdentityFile {directory}/user
Host *
    HostName {host}
    Port {port}
    User {user}
    BatchMode yes
    IdentitiesOnly yes
    IdentityAgent none
    UserKnownHostsFile {directory}/known_hosts
    GlobalKnownHostsFile /dev/null
    UpdateHostKeys no
    KexAlgorithms curve25519-sha256
"""
_SERVER = """
ListenAddress {host}:{port}
HostKey {directory}/host
AuthorizedKeysFile {directory}/authorized_keys
PidFile none
StrictModes no
UsePAM no
PasswordAuthentication no
KbdInteractiveAuthentication no
PermitUserRC no
PermitOpen {host}:{port}
SetEnv HOME={directory}/home
"""


class Sshd(Server):
    """The hosts of `_CLIENT` are ways to it, and so is `cluster`. Its login scripts print."""

    def __init__(self, directory, sockets):
        super().__init__(directory)
        need("ssh", "ssh-keygen")
        self.program = shutil.which("sshd", path=f"{os.environ['PATH']}:/usr/sbin") or unavailable(
            "needs sshd"
        )
        (self.port,) = free_ports(1)
        self.home = directory / "home"
        self.home.mkdir()
        facts = {"directory": directory, "host": HOST, "port": self.port, "user": getpass.getuser()}
        (directory / "ssh_config").write_text(_CLIENT.format(sockets=sockets, **facts))
        (directory / "sshd_config").write_text(_SERVER.format(**facts))
        keys = {name: self._key(name) for name in ("host", "user", "asking", "tcsh", "fish")}
        # These two keys get the login shell of their name.
        shells = [
            f'command="exec {name} -c \\"$SSH_ORIGINAL_COMMAND\\"" {keys[name]}' for name in ("tcsh", "fish")
        ]
        (directory / "authorized_keys").write_text("".join([keys["user"], keys["asking"], *shells]))
        (directory / "known_hosts").write_text(f"[{HOST}]:{self.port} {keys['host']}")
        (directory / "wrong_hosts").write_text(f"[{HOST}]:{self.port} {keys['user']}")
        (directory / "bin").mkdir()
        self.ssh = directory / "bin/ssh"
        self.ssh.write_text(f'#!/bin/sh\nexec {shutil.which("ssh")} -F {directory}/ssh_config "$@"\n')
        self.ssh.chmod(0o755)
        (self.home / ".bashrc").write_text("printf 'no line end, from .bashrc'\n")
        self.set_profile()

    def start(self):
        argv = [self.program, "-D", "-e", "-f", self.directory / "sshd_config"]
        if os.geteuid() == 0 and not os.path.isdir(
            "/run/sshd"
        ):  # It needs that, and it is the system's to make.
            own_run = 'mount -t tmpfs -o mode=755 tmpfs /run && mkdir /run/sshd && exec "$@"'
            argv = ["unshare", "--mount", "sh", "-c", own_run, "sh", *argv]
        self.process = self.spawn(argv)
        self.wait()

    def answers(self):
        with contextlib.suppress(OSError), socket.create_connection((HOST, self.port), 5) as connection:
            return connection.recv(4) == b"SSH-"
        return False

    def close(self):
        # Each login has a session of its own.
        for process in psutil.Process(self.process.pid).children(recursive=True) if self.process else ():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self.kill()

    def set_profile(self, variables=None, more=""):
        """Ensemble and the batch system come with the profile, as at a site."""
        exports = [f"export {name}={shlex.quote(value)}" for name, value in (variables or {}).items()]
        path = f"PATH={shlex.quote(str(Path(sys.executable).parent))}:$PATH"
        lines = [f"echo {GREETING}", "read -r answer", *exports, path, more, ""]
        (self.home / ".bash_profile").write_text("\n".join(lines))

    def logins(self):
        return (self.directory / "output").read_text().count("Accepted publickey")

    def copy_of(self, path="."):
        """Where the host has a path of the laptop."""
        return self.home / "ensemble-remote" / Path(path).resolve().relative_to("/")

    def _key(self, name):
        passphrase, file = PASSPHRASE if name == "asking" else "", self.directory / name
        subprocess.run(
            ["ssh-keygen", "-q", "-t", "ed25519", "-a", "1", "-N", passphrase, "-f", file], check=True
        )
        return file.with_suffix(".pub").read_text()


def start_on(host, *arguments, **options):
    return product.start(*LAPTOP, "--on", host, *arguments, **options)


def on(host, *arguments, status=0, **options):
    done = product.finish(start_on(host, *arguments, **options), status)
    assert "Traceback" not in done.stderr, done.stderr
    return done
