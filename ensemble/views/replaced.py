"""Shows the results that incremental runs have replaced, and whose files are still there."""

import os
import time
from collections.abc import Collection, Sequence

from ensemble.exceptions import Refused
from ensemble.journal.task_state import Replaced, TaskState
from ensemble.session import output, replaced
from ensemble.summary.files import Unusable
from ensemble.summary.partial import PartialState
from ensemble.text import count, printable, shorten
from ensemble.views import phrases, selection
from ensemble.views.command import command
from ensemble.views.observer import Observer

_LISTED = 10


def select(observer: Observer, name: str | None) -> tuple[Collection[TaskState], list[Replaced]]:
    """Returns the tasks and the replaced results that `name` selects, or without one, all. Refuses if there is none."""
    state = observer.state
    if name is None:
        return state.tasks.values(), _not_cleaned(observer)
    try:
        tasks = selection.select(state, name)
    except Refused:
        found = _not_cleaned(observer)
        if not (gone := set(selection.among([each.task for each in found], name))):
            raise
        return [], [each for each in found if each.task in gone]
    uids = {task.spec.uid for task in tasks if task.revision}
    return tasks, [each for each in _not_cleaned(observer) if each.task.spec.uid in uids] if uids else []


def _not_cleaned(observer: Observer) -> list[Replaced]:
    if not observer.state.replaced_count:
        return []
    if isinstance(observer.state, PartialState):
        raise Unusable("a summary has no replaced results")
    return replaced.not_cleaned(observer.session, observer.state)


def places(observer: Observer, result: Replaced) -> output.Places:
    """Returns where the files of a replaced result are now. A sandbox that the user has named stays where it is."""
    session = observer.session
    before = output.places(session, result.task)
    if result.number > observer.state.moved_aside_count:
        return before
    stdout, stderr = (
        str(moved) if os.path.lexists(moved := replaced.place_of(session, result, path)) else path
        for path in (before.stdout, before.stderr)
    )
    return output.Places(str(replaced.directory_of(session, result)), stdout, stderr)


def listing(observer: Observer, results: Sequence[Replaced]) -> list[str]:
    if not results:
        return []
    rows = [("REPLACED", "STATE", "WHEN", "WHY", "FILES")]
    rows += [
        (
            shorten(each.task.path, 70),
            each.task.state,
            phrases.clock(each.time),
            shorten(each.reason, 70),
            os.path.relpath(places(observer, each).sandbox, observer.session.directory),
        )
        for each in results[-_LISTED:]
    ]
    earlier = len(results) - _LISTED
    more = [f"... and {count(earlier, 'earlier one')}; name a task, or use --json."] if earlier > 0 else []
    return [*phrases.table(rows), *more, f"To remove them: {phrases.command('clean', observer.session)}"]


def details(observer: Observer, results: Sequence[Replaced]) -> str:
    """Returns a paragraph for each of a few results, and otherwise their listing."""
    if len(results) > _LISTED:
        return printable("\n".join(listing(observer, results)))
    return printable(phrases.paragraphs(_facts(observer, each) for each in reversed(results)))


def _facts(observer: Observer, result: Replaced) -> list[str]:
    task, when = result.task, time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(result.time))
    lines = (command(task.spec_as_run) or "").splitlines()
    return phrases.table(
        [
            ("Replaced", f"{task.path} ({task.spec.uid}), at {when}: {result.reason}"),
            *(("" if number else "Command", line) for number, line in enumerate(lines)),
            ("State", task.state + (f": {phrases.cause(task.cause)}" if task.cause else "")),
            *(("Result", f"{name} = {value}") for name, value in task.result_values.items()),
            ("Files", places(observer, result).sandbox),
        ]
    )
