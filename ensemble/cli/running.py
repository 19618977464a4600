"""Defines `ensemble run` and `ensemble resume`, which start a run or take one up again."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from ensemble.cli.examples import examples
from ensemble.cli.run_options import (
    CommandOptions,
    command_options,
    incremental_options,
    override_options,
    requested,
)
from ensemble.exceptions import Refused
from ensemble.states import DONE

if TYPE_CHECKING:
    from ensemble.client.incremental.choices import Choices
    from ensemble.workflow.overrides import Overrides

_detach_option = click.option(
    "--detach", is_flag=True, help="Submit the job and return, without following it."
)


@click.command(
    epilog=examples(
        "ensemble run fluid.yaml",
        "ensemble run fluid.yaml --incremental --set steps=50000 --detach",
        "ensemble run --each-line commands.txt --resource generic.slurm --walltime 30",
    )
)
@click.argument("file", type=click.Path(path_type=Path), required=False)
@command_options
@incremental_options
@override_options
@click.option(
    "--keep-open", is_flag=True, help="Keep the job waiting for more work when its tasks have ended."
)
@click.option(
    "--idle-timeout", metavar="TIME", help="Keep it open for this long, such as 30m; 0 is no limit."
)
@_detach_option
@click.option(
    "--rehearse", "rehearsal", is_flag=True, help="Run on this computer, with the target machine's layouts."
)
def run(
    file: Path | None,
    commands: CommandOptions,
    choices: "Choices",
    overrides: "Overrides",
    keep_open: bool,
    idle_timeout: str | None,
    detach: bool,
    rehearsal: bool,
) -> int:
    """Run a YAML workflow, or a list of commands.

    It submits the job, and follows it to its end. Ctrl-C cancels the job, but logging out does not. The exit status is
    0 if all tasks are done.
    """
    from ensemble.cli.following import Following
    from ensemble.client.job import rehearse
    from ensemble.client.submit import submit

    keep_open |= idle_timeout is not None
    written = requested(file, commands, overrides, may_be_empty=keep_open and not choices.is_incremental)
    if keep_open:
        written = written._replace(request=written.request.kept_open(idle_timeout))
    request = written.request
    with Following(detach, until_idle=not keep_open) as following:
        if choices.is_incremental or request.incremental:
            from ensemble.client.incremental.start import Start

            start = Start(
                written, choices, following.start_heartbeat, following.before_submitting, following.stop
            )
            client, warnings = start.anywhere(rehearse.is_asked_for(rehearsal))
        else:
            job_plan = rehearse.resolve_as_asked(request, rehearsal)
            following.before_submitting(job_plan)
            client = submit(request.workflow, job_plan, following.start_heartbeat, following.stop)
            warnings = job_plan.warnings
        following.mirror(client.session)
        return following.to_the_end(client, warnings)


@click.command(
    epilog=examples("ensemble resume last", "ensemble resume last --retry-failed --update fluid.yaml")
)
@click.argument("name", metavar="SESSION")
@click.option("--retry-failed", is_flag=True, help="Also run the failed, canceled and skipped tasks.")
@click.option(
    "--update",
    "file",
    type=click.Path(path_type=Path),
    help="Take the corrected tasks and the resource from this YAML file.",
)
@click.option(
    "--salvage", is_flag=True, help="Continue from the intact part of a damaged journal, which is kept."
)
@override_options
@_detach_option
def resume(
    name: str, retry_failed: bool, file: Path | None, overrides: "Overrides", salvage: bool, detach: bool
) -> int:
    """Continue where a session stopped, in a new job.

    Tasks that are done never run again. If the session is still running, this follows it.
    SESSION is a path, a name or `last`.
    """
    from ensemble.cli.following import Following
    from ensemble.client import resume as resuming
    from ensemble.client.incremental.written import WrittenWorkflow
    from ensemble.client.repairs import update
    from ensemble.client.session_client import SessionClient
    from ensemble.client.yaml_request import request_from_yaml
    from ensemble.session import salvage as salvaging
    from ensemble.session import store
    from ensemble.views import phrases

    session = store.find_own(name)
    if file and (lacking := [name for name in session.config().options if name not in overrides.names]):
        raise Refused(
            f"{session.name} was started with {', '.join(lacking)}, which {file} alone would undo. "
            "Give that here too."
        )
    if overrides.variables and not file:
        raise click.UsageError("--set needs --update FILE.")
    with Following(detach) as following:
        written = file and WrittenWorkflow.read_by(lambda uids: request_from_yaml(file, overrides, uids))
        request = written.request if written else resuming.stored_request(session).overridden(overrides)
        if salvage and (kept := salvaging.salvage(session)):
            click.echo(f"The damaged journal is kept as {kept}.", err=True)
        following.mirror(session)
        client = SessionClient.open(session)
        if client.is_live():
            if retry_failed or file or overrides.resource:
                raise Refused(
                    f"{session.name} is still running. Wait for its end, or "
                    f"`{phrases.command('cancel', session)}`."
                )
            click.echo(f"{session.name} is still running.", err=True)
            return following.to_the_end(client)
        client.await_the_end(following.stop)
        request, repairs = update(session, client.state, written, file) if file and written else (request, [])
        changes = resuming.Changes(repairs, retry_failed)
        resumed = resuming.go_on(
            client, request, changes, following.start_heartbeat, following.before_submitting
        )
        if resumed is None:
            remedy = "" if client.state.state == DONE else " See --retry-failed."
            click.echo(f"Nothing is left to run.{remedy}", err=True)
        return following.to_the_end(client, resumed.warnings if resumed else [])
