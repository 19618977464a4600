"""Played sessions that the tests of the report share."""

from ensemble.journal import records
from ensemble.model.job import JobRequest
from ensemble.model.results import Results
from ensemble.views.report.findings.facts import Facts
from tests.support.simulator.played_session import Simulation
from tests.support.simulator.specs import after, bag, node, task
from tests.support.simulator.workers import FAILURE, Fate


def facts_of(played):
    return Facts(played.session, played.now)


def in_slurm(pipelines, fate=lambda task: Fate(), nodes=2, minutes=60, **options):
    return Simulation(pipelines, fate, job=JobRequest("slurm", "played", nodes, minutes), **options)


def by_name(**seconds):
    """Returns a fate that goes by the first word of a task's name."""
    return lambda each: Fate(seconds[each.spec.name.split("-")[0]])


def study():
    """Has `md` over T, model and seed, of which the last fails, and a `mean` for each T."""
    cases = [(T, model, seed) for T in ("1.0", "2.0", "4.0") for model in ("eam", "lj") for seed in "123"]
    runs = [
        task(f"md-{'-'.join(case)}", values=tuple(zip(("T", "model", "seed"), case, strict=True)))
        for case in cases
    ]
    groups = {}
    means = [
        task(
            f"mean-{T}",
            values=(("T", T),),
            after=after(*runs[6 * at : 6 * at + 6], groups=groups),
            at_least=1,
        )
        for at, T in enumerate(("1.0", "2.0", "4.0"))
    ]

    def fate(each):
        return Fate(5, FAILURE, stderr="ERROR: Lost atoms\n") if each.index == 17 else Fate(10 + each.index)

    played = (
        in_slurm(bag(*runs, *means), fate, groups=groups)
        .start(2, node(4, gpus=1), start_up=5, queue=3000)
        .run()
    )
    for run, (T, model, seed) in zip(runs, cases, strict=True):
        energy = (-float(T) - int(seed)) / (2 if model == "lj" else 1)
        values = (
            ("energy", energy),
            ("phase", "solid" if T == "1.0" else "fluid"),
            ("drift", ("nan",) if seed == "1" else 0.1),
        )
        played.record(records.ResultsTaken(played.now, run.uid, Results("rules", values)))
    return played.record(
        *(records.ResultsTaken(played.now, each.uid, Results("rules", (("energy", 7),))) for each in means)
    )
