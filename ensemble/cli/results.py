"""Defines `ensemble results`."""

import sys

import click

from ensemble.cli.examples import examples


@click.command(
    epilog=examples("ensemble results last", "ensemble results last 'mean-*' --csv > energies.csv")
)
@click.argument("session")
@click.argument("task", required=False)
@click.option("--csv", "as_csv", is_flag=True, help="Print it as CSV.")
@click.option("--json", "as_json", is_flag=True, help="Print it as JSON: a list of flat objects.")
def results(session: str, task: str | None, as_csv: bool, as_json: bool) -> None:
    """Print the table of results, with one row per task.

    Its columns are the sweep values, the metadata and the results.
    SESSION is a path, a name or `last`. TASK is a task's name, uid or path, or a pattern such as 'md-*'.
    """
    from ensemble.session import store
    from ensemble.session.result_table import ResultTable
    from ensemble.views import results as view

    if as_csv and as_json:
        raise click.UsageError("--csv and --json exclude one another. Give one of them.")
    found = store.find(session)
    tasks = view.chosen_tasks(found, task)
    table = ResultTable(tasks, str(found.shared))
    if as_csv or as_json:
        sys.stdout.buffer.writelines(view.as_csv(table) if as_csv else view.as_json(table))
    else:
        print(view.as_text(table))
    sys.stdout.flush()
    for note in view.notes(tasks):
        click.echo(note, err=True)
