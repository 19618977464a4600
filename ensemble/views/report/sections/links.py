"""Makes the buttons that open a task, or list some tasks in the table."""

from collections.abc import Sequence

from ensemble.journal.task_state import TaskState
from ensemble.views import phrases
from ensemble.views.report.findings.facts import Facts
from ensemble.views.report.markup import Html, join, tag
from ensemble.views.report.wording import one_line, short_path
from ensemble.views.spans import AttemptSpan

_NAMES_SHOWN = 6


class Links:
    def __init__(self, facts: Facts) -> None:
        self._state = facts.state
        self.number_of = {task: number for number, task in enumerate(facts.tasks)}
        self.selections: list[tuple[str, list[int]]] = []
        """The title and the tasks of each list that a button asks for."""

    def task(self, task: TaskState, text: str = "", attempt: int | None = None) -> Html:
        text = text or phrases.line(short_path(task), 100)
        if (number := self._number(task)) is None:
            return join([text])
        return tag("button", "link", text, data_task=number, data_attempt=attempt)

    def attempt(self, span: AttemptSpan, text: str = "") -> Html:
        return self.task(span.task, text, span.attempt.number)

    def names(self, tasks: Sequence[TaskState], title: str) -> Html:
        """Names the first few, and lists all under this title on request."""
        first = join(map(self.task, tasks[:_NAMES_SHOWN]), ", ")
        if len(tasks) <= _NAMES_SHOWN:
            return first
        self.selections.append((one_line(title), [n for n in map(self._number, tasks) if n is not None]))
        more = f"{len(tasks) - _NAMES_SHOWN:,} more"
        return join([first, " and ", tag("button", "link", more, data_selection=len(self.selections) - 1)])

    def _number(self, task: TaskState) -> int | None:
        """Returns a task's number on the page. One that was replaced before it ran stands for its successor."""
        shown = task if task in self.number_of else self._state.tasks.get(task.spec.uid)
        return self.number_of[shown] if shown else None
