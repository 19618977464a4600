"""Shows the pilot that this client is alive, so that it never waits for one that is not."""

import contextlib
import subprocess

from ensemble.batch import local
from ensemble.session.directory import Session
from launch_methods.base import BASH

BEAT_SECONDS: float = 30
# A process of its own: it beats while a callback holds the interpreter, and outlives `kill -9` to say so.
# It leaves the file alone once another client has resumed the session. On a full disk the file can be empty.
_BEAT = """
while read -rt "$3"; (($? > 128)); do
    [[ -e $1 && ( ! -s $1 || $(<"$1") == "$2 "* ) ]] && echo "$2 $((++beats))" >"$1"
done
[[ $(<"$1") != "$2 "* ]] || echo gone >"$1"
"""


class ClientHeartbeat:
    """Runs a process that rewrites the session's `client` file every `BEAT_SECONDS`, from `start` until `stop`.

    If it is not `wanted`, it does nothing.
    """

    def __init__(self, wanted: bool = True) -> None:
        self._wanted = wanted
        self._process: subprocess.Popen[bytes] | None = None

    def start(self, session: Session) -> None:
        if not self._wanted:
            return
        session.client_heartbeat.write_text(f"{local.own_id()} 0\n")
        if self._process is None:
            self._process = subprocess.Popen(
                (BASH, "-c", _BEAT, "presence", session.client_heartbeat, local.own_id(), str(BEAT_SECONDS)),
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env={},
                start_new_session=True,
            )

    def stop(self) -> None:
        if process := self._process:
            self._process = None
            # A word rather than the end of the pipe, which a child that the script has forked holds open.
            with contextlib.suppress(OSError, subprocess.TimeoutExpired):
                process.communicate(b"\n", timeout=5)

    def __enter__(self) -> "ClientHeartbeat":
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
