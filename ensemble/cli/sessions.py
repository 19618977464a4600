"""The commands that take a session. SESSION is a path, a name or `last`."""

import click

from ensemble.exceptions import EXIT_INCOMPLETE
from ensemble.states import FINAL
from ensemble.text import count, printable

json_option = click.option("--json", "as_json", is_flag=True, help="Print everything, as JSON.")


def print_json(value: object) -> None:
    import msgspec

    click.echo(msgspec.json.encode(value))


@click.command(epilog="Example: ensemble inspect last event-1/forward/solver")
@click.argument("session")
@click.argument("task", required=False)
@json_option
def inspect(session: str, task: str | None, as_json: bool) -> None:
    """Show what happened in a session, and why.

    SESSION is a path, a name or `last`. TASK is a uid, a path, or a part of one.
    """
    from ensemble.batch import outcome
    from ensemble.session import store
    from ensemble.views import inspect as view

    found = store.find(session)
    state, status = outcome.load(found)
    tasks = view.select(state, task) if task else list(state.tasks.values())
    if as_json:
        print_json(view.as_json(found, state, tasks))
    else:
        click.echo(view.details(found, state, tasks) if task else view.overview(found, state, status))


@click.command("list", epilog="Example: ENSEMBLE_SESSIONS=/scratch/me/sessions ensemble list")
@json_option
def list_sessions(as_json: bool) -> None:
    """List the sessions, oldest first."""
    from ensemble.session import store
    from ensemble.views import inspect as view

    rows = view.listing(store.sessions())
    if as_json:
        print_json(rows)
    elif rows:
        cells = [(row["session"], row["state"], row["resource"] or "", row["summary"]) for row in rows]
        click.echo(printable("\n".join(view.table([("SESSION", "STATE", "RESOURCE", "TASKS"), *cells]))))
    else:
        click.echo(f"There are no sessions in {store.home()}.", err=True)


@click.command(epilog="Example: ensemble cancel last")
@click.argument("session")
@click.argument("task", required=False)
def cancel(session: str, task: str | None) -> int:
    """End a session and its batch job, or only the tasks that TASK names."""
    from ensemble.batch import outcome
    from ensemble.client.cancel import cancel as cancel_session
    from ensemble.session import store
    from ensemble.session.messages import Cancel
    from ensemble.views import inspect as view
    from ensemble.views import summary

    found, reason = store.find(session), "the user ran `ensemble cancel`"
    state, _ = outcome.load(found)
    if state.ended and not state.continues:
        click.echo(f"{found.name} has ended already: {state.state}.")
    elif task:
        unfinished = [each for each in view.select(state, task) if each.state not in FINAL]
        for each in unfinished:
            found.post(Cancel(reason, each.spec.uid))
        click.echo(f"Asked the pilot to cancel {count(len(unfinished), 'unfinished task')}.")
    else:
        cancel_session(found, reason)
        state, _ = outcome.load(found)
        click.echo(summary.render(found, state))
        return 0 if state.ended else EXIT_INCOMPLETE
    return 0
