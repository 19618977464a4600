"""Starts the mirrors' feeders for a client, and waits a little for them at the end of a run."""

import contextlib
import subprocess
import sys
import threading
import time
from pathlib import Path

import msgspec

from ensemble.batch.environment import inherited_environment
from ensemble.mirrors.address import Address, from_environment
from ensemble.mirrors.feeder import FeedSettings, Report
from ensemble.session.directory import Session
from ensemble.terminal import say
from ensemble.views import phrases

_LONGEST_WAIT = 15
_SILENT_WAIT = 5
_FAILING_WAIT = 2
"""The seconds to wait at the end of a run: in all; without progress; and for a server that was failing already."""
_WARN_AFTER = 10

# With the client's search path alone, so that no file in the working directory can stand in for a module.
_START = "import sys; sys.path[:] = sys.argv[1:]; from ensemble.mirrors.feeder import main; main()"


class Feed:
    """Starts one feeder process and follows its reports. Nothing here raises."""

    def __init__(self, address: Address, session: Session, from_start: bool) -> None:
        self.address = address
        self.report = Report()
        self._progressed = time.monotonic()
        self._process: subprocess.Popen[bytes] | None = None
        self._listener = threading.Thread(target=self._listen, name="ensemble-mirror", daemon=True)
        try:
            self._process = subprocess.Popen(
                (sys.executable, "-I", "-c", _START, *(str(Path(entry).absolute()) for entry in sys.path)),
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,  # The libraries' logs and warnings may quote the URL.
                env=inherited_environment(),
                start_new_session=True,  # After Ctrl-C it still has the cancellation to report.
            )
            self._listener.start()
        except (OSError, RuntimeError) as error:  # Login nodes ration processes.
            self.report = Report(f"its feeder could not be started: {error}")
            self.stop()
        self._send_line(
            msgspec.json.encode(
                FeedSettings(address.kind.name, address.url, str(session.directory), from_start)
            )
        )

    @property
    def is_busy(self) -> bool:
        return self._listener.is_alive() and not self.report.complete

    @property
    def problem(self) -> str:
        return self.report.problem or "it has not answered in time"

    def finish(self) -> None:
        # A line rather than the end of the pipe, which a child that the script has forked holds open.
        self._send_line(b"")

    def is_worth_waiting_for(self, since: float) -> bool:
        """Returns whether to go on with a wait for the feeder that began at `since`."""
        timeout = _FAILING_WAIT if self.report.problem else _SILENT_WAIT
        return time.monotonic() < min(max(since, self._progressed) + timeout, since + _LONGEST_WAIT)

    def stop(self) -> None:
        if process := self._process:
            # One that has finished is only closing its connection.
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(0.5 if self.report.complete else 0)
            self._process = None
            process.kill()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(1)
            if process.stdin:
                process.stdin.close()

    def _send_line(self, line: bytes) -> None:
        if self._process and self._process.stdin:
            with contextlib.suppress(OSError):
                self._process.stdin.write(line + b"\n")

    def _listen(self) -> None:
        """Reads the feeder's reports, and warns once if its server keeps failing."""
        if not ((process := self._process) and process.stdout):
            return
        has_warned, failing_since = False, None
        with process.stdout as reports:
            for line in reports:
                with contextlib.suppress(msgspec.DecodeError):  # A site's start-up hook may print too.
                    self.report = msgspec.json.decode(line, type=Report)
                now = time.monotonic()
                if not self.report.problem:
                    self._progressed, failing_since = now, None
                    continue
                failing_since = failing_since or now
                if now - failing_since >= _WARN_AFTER and not has_warned:
                    has_warned = True
                    say(f"warning: {self.address.label}: {self.report.problem}. The mirror keeps trying.")
        if self._process and not (self.report.complete or self.report.problem):
            self.report = Report("its feeder has died")


class Mirrors:
    """Feeds all the mirrors that the environment switches on.

    Make this before anything is submitted: it refuses a URL that could never work.
    """

    def __init__(self) -> None:
        self.addresses = from_environment()
        self.feeds: list[Feed] = []
        self._session: Session | None = None
        self._detached = False

    def start(self, session: Session, detached: bool = False, from_start: bool = False) -> None:
        """Starts a feeder for each mirror.

        A `detached` run has no client, so it gets only the command that feeds its mirrors.
        """
        self._session, self._detached = session, detached
        if not detached:
            self.feeds = [Feed(address, session, from_start) for address in self.addresses]

    def finish(self, patient: bool = False) -> None:
        """Lets the feeders send the journal as it is now. If `patient`, they take as long as they need."""
        since = time.monotonic()
        try:
            for feed in self.feeds:
                feed.finish()
            while any(f.is_busy and (patient or f.is_worth_waiting_for(since)) for f in self.feeds):
                time.sleep(0.01)
        finally:
            self.stop()

    def stop(self) -> None:
        for feed in self.feeds:
            feed.stop()

    def close(self) -> None:
        """Gives the feeders a short time to finish at the end of a run, and warns of mirrors that are behind."""
        session, self._session = self._session, None
        if not (session and self.addresses):
            return
        command = phrases.command("mirror", session)
        if self._detached:
            say(f"Without a client, nothing feeds the mirrors. To feed them: {command} --follow")
            return
        with contextlib.suppress(KeyboardInterrupt):  # The run is over; only this wait is cut short.
            self.finish()
        behind = [f"{f.address.label} is behind ({f.problem})" for f in self.feeds if not f.report.complete]
        if behind:
            say(f"warning: {'; '.join(behind)}. To catch up: {command}")

    def __enter__(self) -> "Mirrors":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
