"""Does what the commands that start work have in common: signals, mirrors, following the session, and its summary.

The command line loads this module for every command, so it imports the rest only when it is used.
"""

import contextlib
import os
from collections.abc import Sequence
from importlib import import_module
from typing import TYPE_CHECKING

import click

from ensemble.exceptions import EXIT_INCOMPLETE, EXIT_INTERRUPTED, Refused
from ensemble.model.states import DONE
from ensemble.text import printable

if TYPE_CHECKING:
    from ensemble.client.job.target import JobPlan
    from ensemble.client.session_client import SessionClient
    from ensemble.mirrors.feeds import Mirrors
    from ensemble.session.directory import Session


class Following:
    """Holds a command's part in a session, from before its job is submitted until the command ends."""

    def __init__(self, detach: bool, until_idle: bool = False) -> None:
        """With `until_idle`, it leaves a job that another command has kept open once that has nothing to do."""
        from ensemble.client.follow import Signals
        from ensemble.client.heartbeat import ClientHeartbeat

        self._detach, self._signals, self._stack = detach, Signals(), contextlib.ExitStack()
        self._until_idle = until_idle
        self._mirrors = _mirrors()
        self.stop = self._signals.stop
        self.start_heartbeat = self._stack.enter_context(ClientHeartbeat(wanted=not detach)).start

    def __enter__(self) -> "Following":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._stack.close()
        if isinstance(error, Refused) and self._signals.interrupts:
            raise KeyboardInterrupt  # A copy that Ctrl-C has stopped is no fault of the input.

    def before_submitting(self, job_plan: "JobPlan") -> None:
        """Counts signals from now on, so that none comes between a submission and the note of the job's id."""
        self._stack.enter_context(self._signals.caught(term=job_plan.setting != "submitted"))

    def mirror(self, session: "Session") -> None:
        if self._mirrors:
            self._mirrors.start(session, self._detach)

    def to_the_end(self, client: "SessionClient", warnings: Sequence[str] = ()) -> int:
        """Follows the session, unless it has ended or is to be left to itself. Returns the exit status."""
        from ensemble.client.follow import Follower

        state = client.state
        if state.ended is None:
            if self._detach and not self._signals.interrupts:
                return _detach(client, warnings)
            import_module("ensemble.views.summary")  # It costs nothing while the job starts.
            with self._signals.caught(term=False):
                Follower(client, self._signals, warnings=warnings).follow(
                    lambda: self._until_idle and state.idle_until is not None
                )
        # Ctrl-C is the usual way to end a job that was kept open, and cuts nothing short once that is idle.
        waited_until = state.open_until if state.pools else state.jobs[-1].idle_until
        was_idle = waited_until is not None and state.ended is not None and state.cause is None
        is_interrupted = self._signals.interrupts > 0 and not was_idle
        status = _conclude(client, fetch=not is_interrupted)
        return EXIT_INTERRUPTED if is_interrupted else status


def _mirrors() -> "Mirrors | None":
    """Returns the mirrors, which end with the command. A run without any is spared their import."""
    from ensemble.model.job import MIRROR_VARIABLES

    if os.environ.keys().isdisjoint(MIRROR_VARIABLES):
        return None
    from ensemble.mirrors.feeds import Mirrors

    return click.get_current_context().with_resource(Mirrors())


def _conclude(client: "SessionClient", fetch: bool) -> int:
    """Fetches the run's `outputs`, prints its summary, and returns the exit status."""
    from ensemble.client.files import fetch_outputs
    from ensemble.journal import queries
    from ensemble.session.rehearsal_files import set_aside_warnings
    from ensemble.views import summary

    session, state = client.session, client.state
    warnings = fetch_outputs(session, session.config().outputs, state) if fetch else []
    _warn([*warnings, *set_aside_warnings(session)])
    click.echo(summary.render(session, state))
    is_done = state.state == DONE if state.ended is not None else queries.lacks_nothing(state)
    return 0 if is_done and not warnings else EXIT_INCOMPLETE


def _detach(client: "SessionClient", warnings: Sequence[str]) -> int:
    """Tells the user how to find a session that goes on without this client, and returns the exit status."""
    from ensemble.views import phrases

    _warn(warnings)
    session = client.session
    handles = (job.handle for job in client.state.live_jobs if job.handle and job.handle.system != "local")
    if jobs := ", ".join(map(phrases.job, handles)):
        click.echo(f"The session {session.name} has been submitted as {jobs}.", err=True)
    if (config := session.config()).keeps_open:
        click.echo(phrases.kept_open(session, config.idle_seconds), err=True)
    click.echo(f"Next: {phrases.command('inspect', session)}", err=True)
    click.echo(session.directory)
    return 0


def _warn(warnings: Sequence[str]) -> None:
    for warning in warnings:
        click.echo(f"warning: {printable(warning)}", err=True)
