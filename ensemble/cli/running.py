"""Defines `ensemble run` and `ensemble resume`, which start a run or take one up again."""

import sys
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

import click

from ensemble.cli.run_options import CommandOptions, command_options, override_options, requested
from ensemble.exceptions import EXIT_INCOMPLETE, EXIT_INTERRUPTED, Refused
from ensemble.states import DONE

if TYPE_CHECKING:
    from ensemble.client.follow import Follower
    from ensemble.client.session_client import SessionClient
    from ensemble.journal.state import SessionState
    from ensemble.mirrors.feeds import Mirrors
    from ensemble.session.directory import Session
    from ensemble.workflow.overrides import Overrides

_detach_option = click.option("--detach", is_flag=True, help="Submit the job and return; it needs no client.")


@click.command(epilog="Example: ensemble run melt.yaml")
@click.argument("file", type=click.Path(path_type=Path), required=False)
@command_options
@override_options
@click.option("--keep-open", is_flag=True, help="When all has ended, the job waits for further work.")
@click.option("--idle-timeout", metavar="TIME", help="The same, for so long: seconds, or 30m; 0 is no limit.")
@_detach_option
@click.option(
    "--rehearse", "rehearsal", is_flag=True, help="Run here, with the target machine's layouts and wrappers."
)
def run(
    file: Path | None,
    commands: CommandOptions,
    overrides: "Overrides",
    keep_open: bool,
    idle_timeout: str | None,
    detach: bool,
    rehearsal: bool,
) -> int:
    """Run the ensemble in a YAML file, or a list of commands, and follow it to its end."""
    from ensemble.client.follow import Follower, Signals
    from ensemble.client.heartbeat import ClientHeartbeat
    from ensemble.client.job import rehearse
    from ensemble.client.submit import submit

    keep_open |= idle_timeout is not None
    request = requested(file, commands, overrides, may_be_empty=keep_open)
    if keep_open:
        request = request.kept_open(idle_timeout)
    mirrors = _mirrors()
    job_plan = rehearse.resolve_as_asked(request, rehearsal)
    signals = Signals()
    with (
        signals.caught(term=job_plan.setting != "submitted"),
        ClientHeartbeat(wanted=not detach) as heartbeat,
    ):
        try:
            client = submit(request.workflow, job_plan, heartbeat.start, signals.stop)
        except Refused:
            if signals.interrupts:
                return EXIT_INTERRUPTED
            raise
        mirrors.start(client.session, detach)
        if detach and not signals.interrupts:
            return _detach(client, job_plan.warnings)
        return _follow(Follower(client, signals, warnings=job_plan.warnings))


@click.command(epilog="Example: ensemble resume last --retry-failed --update melt.yaml")
@click.argument("name", metavar="SESSION")
@click.option("--retry-failed", is_flag=True, help="Run failed, canceled and skipped tasks again too.")
@click.option(
    "--update",
    "file",
    type=click.Path(path_type=Path),
    help="Take repaired tasks and the resource from this YAML.",
)
@click.option(
    "--salvage", is_flag=True, help="Go on from the sound part of a damaged journal; the original is kept."
)
@override_options
@_detach_option
def resume(
    name: str, retry_failed: bool, file: Path | None, overrides: "Overrides", salvage: bool, detach: bool
) -> int:
    """Go on where a session stopped. Tasks that are done never run again.

    SESSION is a path, a name or `last`. One that is still running is followed.
    """
    from ensemble.client import resume as resuming
    from ensemble.client.follow import Follower, Signals
    from ensemble.client.heartbeat import ClientHeartbeat
    from ensemble.client.session_client import SessionClient
    from ensemble.client.yaml_request import request_from_yaml
    from ensemble.session import salvage as salvaging
    from ensemble.session import store
    from ensemble.views import phrases

    session = store.find_own(name)
    signals = Signals()
    mirrors = _mirrors()
    if file and (lacking := [name for name in session.config().options if name not in overrides.names]):
        raise Refused(
            f"{session.name} was started with {', '.join(lacking)}, which {file} alone would undo. "
            "Give that here too."
        )
    if overrides.variables and not file:
        raise click.UsageError("--set needs --update FILE.")
    request = (
        request_from_yaml(file, overrides) if file else resuming.stored_request(session).overridden(overrides)
    )
    if salvage and (kept := salvaging.salvage(session)):
        click.echo(f"The damaged journal is kept as {kept}.", err=True)
    mirrors.start(session, detach)
    client = SessionClient.open(session)
    if client.is_live():
        if retry_failed or file or overrides.resource:
            raise Refused(
                f"{session.name} is still running. Wait for its end, or `ensemble cancel {phrases.handle(session)}`."
            )
        click.echo(f"{session.name} is still running.", err=True)
        if detach:
            return _detach(client, [])
        with signals.caught(term=False):
            return _follow(Follower(client, signals))
    client.await_the_end(signals.stop)
    tasks = resuming.pair_up(client.state, request.workflow, file) if file else []
    repairs = [*resuming.new_groups(client.state, request.workflow.groups), *resuming.repairs(session, tasks)]
    records = resuming.records_to_resume(repairs, retry_failed)
    if (job_plan := resuming.next_job(session, request, records)) is None:
        resuming.record_without_job(client, records)
        remedy = "" if client.state.state == DONE else " See --retry-failed."
        click.echo(f"Nothing is left to run.{remedy}", err=True)
        return _conclude(session, client.state)
    with (
        signals.caught(term=job_plan.setting != "submitted"),
        ClientHeartbeat(wanted=not detach) as heartbeat,
    ):
        warnings = resuming.reopen(client, records, job_plan, heartbeat.start)
        if detach and not signals.interrupts:
            return _detach(client, warnings)
        return _follow(Follower(client, signals, warnings=warnings))


def _mirrors() -> "Mirrors":
    from ensemble.mirrors.feeds import Mirrors

    return click.get_current_context().with_resource(Mirrors())


def _follow(follower: "Follower") -> int:
    import_module(
        "ensemble.session.run_lists"
    )  # For `_conclude`. Now it costs nothing, as the pilot is loading.
    import_module("ensemble.views.summary")
    follower.follow()
    state = follower.state
    # Ctrl-C is the usual way to end a job that was kept open, and cuts nothing short once that is idle.
    was_idle = state.jobs[-1].idle_until is not None and state.ended is not None and state.cause is None
    is_interrupted = follower.signals.interrupts > 0 and not was_idle
    status = _conclude(follower.session, state, fetch=not is_interrupted)
    return EXIT_INTERRUPTED if is_interrupted else status


def _conclude(session: "Session", state: "SessionState", fetch: bool = True) -> int:
    """Fetches the run's `outputs`, prints its summary, and returns the exit status."""
    from ensemble.session.rehearsal_files import set_aside_warnings
    from ensemble.session.run_lists import fetch_outputs
    from ensemble.text import printable
    from ensemble.views import summary

    config = session.config()
    warnings = fetch_outputs(session, config.outputs, len(state.jobs)) if fetch else []
    for warning in [*warnings, *set_aside_warnings(session)]:
        print(f"warning: {printable(warning)}", file=sys.stderr)
    click.echo(summary.render(session, state))
    return 0 if state.state == DONE and not warnings else EXIT_INCOMPLETE


def _detach(client: "SessionClient", warnings: list[str]) -> int:
    """Tells the user how to find a session that goes on without this client, and returns the exit status."""
    from ensemble.text import printable
    from ensemble.views import phrases

    for warning in warnings:
        click.echo(f"warning: {printable(warning)}", err=True)
    session = client.session
    if (job := client.job.handle) and job.system != "local":
        click.echo(f"The session {session.name} has been submitted as {phrases.job(job)}.", err=True)
    if (config := session.config()).keeps_open:
        click.echo(phrases.kept_open(session, config.idle_seconds), err=True)
    click.echo(f"Next: ensemble inspect {phrases.handle(session)}", err=True)
    click.echo(session.directory)
    return 0
