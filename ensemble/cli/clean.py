"""Defines `ensemble clean`, which removes the files of replaced results."""

import click

from ensemble.cli.examples import examples
from ensemble.exceptions import EXIT_INCOMPLETE, Refused
from ensemble.text import count, printable, size

_LISTED = 10


@click.command(epilog=examples("ensemble clean last --dry-run", "ensemble clean last --yes"))
@click.argument("name", metavar="SESSION")
@click.option("--yes", is_flag=True, help="Remove them without asking.")
@click.option("--dry-run", is_flag=True, help="Only show what would be removed.")
def clean(name: str, yes: bool, dry_run: bool) -> int:
    """Remove the results that incremental runs have replaced.

    These are the old sandboxes of tasks that have run again, or have left the workflow.
    SESSION is a path, a name or `last`.
    """
    import sys

    from ensemble.session import file_tree, replaced, store
    from ensemble.views import phrases
    from ensemble.views.observer import Observer

    session = store.find_own(name)
    state = Observer(session).state
    results = [
        each for each in replaced.not_cleaned(session, state) if each.number <= state.moved_aside_count
    ]
    if not results:
        click.echo(f"{session.name} has no replaced results.")
        return 0
    sized = [(file_tree.bytes_in(replaced.directory_of(session, each)), each) for each in results]
    sized.sort(key=lambda pair: -pair[0])
    rows = [(size(amount), each.task.path, each.reason) for amount, each in sized[:_LISTED]]
    click.echo(printable("\n".join(phrases.table([("SIZE", "TASK", "REPLACED BECAUSE"), *rows]))))
    if len(sized) > len(rows):
        click.echo(f"... and {count(len(sized) - len(rows), 'smaller one')}.")
    total = f"{count(len(results), 'replaced result')}, {size(sum(amount for amount, _ in sized))}"
    click.echo(printable(f"{total}, in {session.replaced}."))
    if dry_run:
        return 0
    if not yes:
        click.echo("Remove them? [y/N] ", nl=False, err=True)
        if (sys.stdin.readline() if sys.stdin else "").strip().lower() not in ("y", "yes"):
            click.echo("Nothing was removed. With --yes it does not ask.", err=True)
            return EXIT_INCOMPLETE
    for each in results:
        try:
            file_tree.remove(replaced.directory_of(session, each))
        except OSError as error:
            raise Refused(
                f"cannot remove {error.filename}: {error.strerror}. Fix that, and clean again."
            ) from None
    click.echo(f"Removed {total}.")
    return 0
