"""Defines the commands that show or cancel sessions. SESSION is a path, a name or `last`."""

import sys
import time
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, get_args

import click

from ensemble.cli.examples import examples
from ensemble.exceptions import EXIT_INCOMPLETE, Refused
from ensemble.model.cause_kinds import CauseKind
from ensemble.model.states import DONE, FINAL, TRANSITIONS
from ensemble.text import count, printable

if TYPE_CHECKING:
    from ensemble.journal.task_state import TaskState
    from ensemble.views.observer import Observer

json_option = click.option("--json", "as_json", is_flag=True, help="Print everything, as JSON.")

STATES = tuple(state.lower() for state in TRANSITIONS["task"])
CAUSES = get_args(CauseKind)


def print_json(value: object) -> None:
    import msgspec

    click.echo(msgspec.json.encode(value))


@click.command(epilog=examples("ensemble status --watch", "ensemble status fluid 'mean-*'"))
@click.argument("session", default="last")
@click.argument("task", required=False)
@click.option("--watch", is_flag=True, help="Keep updating until the end, and exit with 0 if all is done.")
@json_option
def status(session: str, task: str | None, watch: bool, as_json: bool) -> int:
    """Show progress, the likely finish, and why tasks wait.

    SESSION is a path, a name or `last`, the default. With TASK, only those tasks are shown.
    TASK is a task's name, uid or path, or a pattern such as 'md-*'.
    """
    from ensemble.session import store
    from ensemble.views.observer import briefly

    return briefly(store.find(session), lambda observer: _show_status(observer, task, watch, as_json))


def _show_status(observer: "Observer", task: str | None, watch: bool, as_json: bool) -> int:
    import msgspec

    from ensemble.views import selection
    from ensemble.views import watch as live
    from ensemble.views.status import StatusView

    # A look can replace the state, and its tasks with it.
    select = lru_cache(maxsize=1)(selection.select)

    def chosen() -> "list[TaskState] | None":
        return select(observer.state, task) if task else None

    def draw() -> str:
        now, tasks = StatusView(observer, time.time()), chosen()
        if as_json:
            return msgspec.json.encode(now.as_json(tasks)).decode()
        return now.about(tasks) if tasks else now.text()

    def is_over() -> bool:
        tasks = chosen()
        return observer.state.ended is not None or bool(
            tasks and all(t.state in FINAL and not t.cut_off for t in tasks)
        )

    if not watch:
        click.echo(draw().encode() if as_json else draw())
        return 0
    live.watch(observer, draw, is_over, in_place=not as_json)
    tasks = chosen()
    all_done = all(each.state == DONE for each in tasks) if tasks else observer.state.state == DONE
    return 0 if all_done else EXIT_INCOMPLETE


@click.command(
    epilog=examples(
        "ensemble inspect last",
        "ensemble inspect last --state failed",
        "ensemble inspect last md-1.0-1 --follow",
    )
)
@click.argument("session")
@click.argument("task", required=False)
@click.option(
    "--state",
    "states",
    type=click.Choice(STATES, case_sensitive=False),
    multiple=True,
    metavar="STATE",
    help=f"Only tasks in this state: {', '.join(STATES)}. May be repeated.",
)
@click.option(
    "--cause",
    "causes",
    type=click.Choice(CAUSES, case_sensitive=False),
    multiple=True,
    metavar="CAUSE",
    help="Only tasks with this cause, such as exit, timeout or out_of_memory. May be repeated.",
)
@click.option("--follow", is_flag=True, help="Print one task's output as it comes, until the task ends.")
@json_option
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV, with one row per task.")
def inspect(
    session: str,
    task: str | None,
    states: tuple[str, ...],
    causes: tuple[str, ...],
    follow: bool,
    as_json: bool,
    as_csv: bool,
) -> int:
    """Show what happened in a session, and why.

    It lists the tasks, and groups their failures by cause. With TASK, it shows that task's command, sandbox, ranks
    and output.

    SESSION is a path, a name or `last`. TASK is a task's name, uid or path, or a pattern such as 'md-*'.
    """
    from ensemble.session import store
    from ensemble.views import export, picture, replaced, selection, watch
    from ensemble.views import inspect as view
    from ensemble.views.observer import Observer, briefly

    if follow + as_json + as_csv > 1:
        raise click.UsageError("--follow, --json and --csv exclude one another. Give one of them.")

    def show(observer: Observer) -> int:
        named, earlier = replaced.select(observer, task)
        tasks = selection.narrow(named, [name.upper() for name in states], causes)
        if states or causes:
            earlier = []
        if as_json or as_csv:
            sys.stdout.buffer.writelines(
                export.as_json(observer, tasks, earlier, is_whole=not task)
                if as_json
                else export.as_csv(observer.session, tasks)
            )
        elif follow:
            if len(tasks) != 1:
                remedy = (
                    f"Name one, such as {tasks[0].path} ({tasks[0].spec.uid})."
                    if tasks
                    else "Drop the filter."
                )
                raise Refused(f"--follow takes one task, and {len(tasks):,} match. {remedy}")
            watch.follow_output(observer, tasks[0])
            return 0 if tasks[0].state == DONE else EXIT_INCOMPLETE
        elif not (task or states or causes):
            click.echo(view.overview(observer, earlier))
        elif tasks or earlier:
            texts = [view.details(observer, tasks, picture.wants_colour(sys.stdout))] if tasks else []
            print("\n\n".join(filter(None, [*texts, replaced.details(observer, earlier)])))
        else:
            click.echo("No task matches.", err=True)
        return 0

    found = store.find(session)
    return briefly(found, show) if task and not follow else show(Observer(found))


@click.command(epilog=examples("ensemble report last -o fluid.html"))
@click.argument("session")
@click.option(
    "-o",
    "--output",
    "file",
    type=click.Path(path_type=Path, readable=False, allow_dash=True),
    metavar="FILE",
    help="Where to write it; - is stdout.  [default: the session's name, with .html]",
)
def report(session: str, file: Path | None) -> None:
    """Write a session as one HTML page, which needs no network.

    It shows what the run cost and what to change next time, the failures, a timeline, and plots of the results.
    SESSION is a path, a name or `last`.
    """
    from ensemble.session import store
    from ensemble.views.report import page

    found = store.find(session)
    file = file or Path(f"{found.name}.html")
    if file.is_dir():
        file /= f"{found.name}.html"
    if found.needs(file):
        raise Refused(f"{file}: the session needs this file. Give -o another name.")
    data = page.render(found, time.time()).encode(errors="replace")
    if str(file) == "-":
        sys.stdout.buffer.write(data)
        return
    try:
        file.write_bytes(data)
    except OSError as error:
        raise Refused(f"{file}: cannot write the report: {error.strerror}. Give -o another place.") from None
    click.echo(printable(str(file)))


@click.command(
    "list", epilog=examples("ensemble list", "ENSEMBLE_SESSIONS=/scratch/me/sessions ensemble list")
)
@json_option
def list_sessions(as_json: bool) -> None:
    """List the sessions, oldest first."""
    from ensemble.session import store
    from ensemble.views import inspect as view
    from ensemble.views import phrases

    rows = view.listing(store.sessions())
    if as_json:
        print_json(rows)
    elif rows:
        cells = [(row["session"], row["state"], row["resource"] or "", row["summary"]) for row in rows]
        click.echo(printable("\n".join(phrases.table([("SESSION", "STATE", "RESOURCE", "TASKS"), *cells]))))
    if private := store.closed():
        click.echo(
            f"Left out: {count(len(private), 'private session')} of others; see `ensemble share`.", err=True
        )
    elif not (rows or as_json):
        click.echo(f"There are no sessions in {store.home()}.", err=True)


@click.command(epilog=examples("ensemble cancel last", "ensemble cancel last 'md-2.5-*'"))
@click.argument("session")
@click.argument("task", required=False)
def cancel(session: str, task: str | None) -> int:
    """End a session and its batch job, or some of its tasks.

    SESSION is a path, a name or `last`. TASK is a task's name, uid or path, or a pattern such as 'md-*'.
    """
    from ensemble.client.session_client import SessionClient
    from ensemble.session import store, successors
    from ensemble.views import selection, summary

    client, reason = SessionClient.open(store.find_own(session)), "the user ran `ensemble cancel`"
    monitor, state = client.monitor, client.state
    if task or not state.pools:  # Jobs of pools can be in the queue although none of their pilots is alive.
        monitor.look()
    if state.ended is not None:
        successors.cancel_needless(client.session, state)
        click.echo(f"{client.session.name} has ended already: {state.state}.")
    elif task:
        uids = [each.spec.uid for each in selection.select(state, task) if each.state not in FINAL]
        is_answered = client.cancel_tasks(uids, reason)
        words = "Canceled" if is_answered else "Asked the pilot to cancel"
        click.echo(f"{words} {count(len(uids), 'unfinished task')}.")
    else:
        client.cancel(reason)
        monitor.look()
        click.echo(summary.render(client.session, state))
        return 0 if state.ended else EXIT_INCOMPLETE
    return 0
