"""The summary at the end of a run calls tasks alike only if they have failed in the same way."""

from ensemble.model.cause import Cause
from ensemble.views import outputs, summary
from tests.support.report_runs import facts_of
from tests.support.simulator.played_session import Simulation
from tests.support.simulator.specs import bag, task
from tests.support.simulator.workers import Fate


def failures_of(errors):
    def fate(each):
        return Fate(1, Cause("exit", "status 1"), stderr=errors[each.index])

    played = Simulation(bag(*(task(f"t{i}") for i in range(len(errors)))), fate).start(1).run()
    return "\n".join(summary.failures(played.session, played.state)), played


def test_tasks_of_one_status_are_listed_by_their_errors_as_in_the_report():
    lost = [f"ERROR: Lost atoms: {n}\nLast command: run\nbye\nbye\n" for n in range(3)]
    text, played = failures_of([*lost, "ValueError: math domain error\n"])
    first, second = text.split("  FAILED ")[1:]
    assert "| ERROR: Lost atoms: 0" in first and "and 2 more tasks alike" in first
    assert "/t3: " in second and "| ValueError" in second and "alike" not in second
    assert [len(group.tasks) for group in facts_of(played).failures.groups] == [3, 1]


def test_only_a_sample_is_read_and_the_rest_is_not_called_alike(monkeypatch):
    read, calls = outputs.read, []
    monkeypatch.setattr(outputs, "read", lambda *given: calls.append(given) or read(*given))
    monkeypatch.setattr(summary, "OUTPUTS_READ", 4)
    text, _ = failures_of(["ERROR: Lost atoms\n"] * 15 + ["ValueError: math domain error\n"] * 5)
    assert len(calls) == 4
    assert "and 2 more tasks alike" in text and "| ValueError" in text
    assert "and 15 more tasks with this status, whose output was not read" in text
