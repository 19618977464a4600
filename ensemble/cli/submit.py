"""Defines `ensemble submit`, which adds tasks to a session."""

import click

from ensemble.cli.examples import examples
from ensemble.cli.run_options import CommandOptions, command_options, options_with_a_value
from ensemble.text import printable


class _Submit(click.Command):
    """Leaves the words of a command alone although `--` is left out, since it may well have a `--name` too."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        with_value, positions, has_session = options_with_a_value(self), iter(range(len(args))), False
        for position in positions:
            if (word := args[position]) == "--":
                break
            if word in with_value:
                next(positions, None)
            elif not word.startswith("-") and has_session:
                return super().parse_args(ctx, [*args[:position], "--", *args[position:]])
            else:
                has_session |= not word.startswith("-")
        return super().parse_args(ctx, args)


@click.command(
    cls=_Submit,
    epilog=examples(
        "ensemble submit last --ranks 4 --after 'md-*' -- ./analyse --all",
        "ensemble submit last --each-line more.txt",
    ),
)
@click.argument("session")
@click.argument("words", metavar="[-- COMMAND...]", nargs=-1, type=click.UNPROCESSED)
@command_options
@click.option(
    "--after", metavar="TASK", multiple=True, help="Wait until these tasks have ended. May be repeated."
)
def submit(session: str, words: tuple[str, ...], commands: CommandOptions, after: tuple[str, ...]) -> None:
    """Add a task to a session, and print its uid.

    The words after -- are the command and its exact arguments, and it runs in this directory. A session that has ended
    gets a new job. SESSION is a path, a name or `last`. A task finds its own session in $ENSEMBLE_SESSION.
    """
    from ensemble.client.follow import Signals
    from ensemble.client.further_tasks import FurtherTasks
    from ensemble.client.session_client import SessionClient
    from ensemble.client.submit_planner import SubmitPlanner
    from ensemble.session import store
    from ensemble.views import phrases
    from ensemble.workflow.commands import of_lines, of_words

    if bool(words) == bool(commands.each_line):
        raise click.UsageError("Give either a command after --, or --each-line FILE.")
    found = store.find_own(session)
    tasks = (
        of_lines(commands.each_line, commands.fields)
        if commands.each_line
        else of_words(words, commands.fields)
    )
    client, signals = SessionClient.open(found), Signals()
    planner = SubmitPlanner(found, client.state, tasks)
    submission = FurtherTasks(client, planner.message(after), planner, signals.stop)
    try:
        with signals.caught(term=False):
            added = submission.add()
    except KeyboardInterrupt:
        if client.unanswered:
            click.echo("The request has been sent, so its tasks may run all the same.", err=True)
        raise
    for warning in planner.warnings(added.pipeline.spec, added.new_job):
        click.echo(f"warning: {printable(warning)}", err=True)
    for job in client.state.live_jobs if added.new_job else ():
        if (handle := job.handle) and handle.system != "local":
            config = found.config().for_job(job.settings) if job.settings else found.config()
            click.echo(
                f"Submitted {phrases.job(handle)} for {phrases.request(config, handle.nodes)}.", err=True
            )
    click.echo("\n".join(task.spec.uid for task in added.pipeline.stages[0].tasks))
