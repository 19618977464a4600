"""Where the tasks of exclusive labels run."""

from msgspec.structs import replace

from ensemble.readiness.colocation import nodes_of
from tests.support.simulator.scripted_run import Run


class Labelled(Run):
    """The tasks of each stage have the exclusive labels a, b, a, b and so on."""

    @staticmethod
    def _pipeline(p, stages):
        def labelled(stage):
            tasks = (
                replace(task, colocate="ab"[t % 2], exclusive=True) for t, task in enumerate(stage.tasks)
            )
            return replace(stage, tasks=tuple(tasks))

        plain = Run._pipeline(p, stages)
        return replace(plain, stages=tuple(map(labelled, plain.stages)))

    def nodes_by_label(self):
        while self.running:
            self.end(self.running[0])
        assert self.state.state == "DONE"
        tasks = self.state.tasks.values()
        return [{n for t in tasks if t.spec.colocate == label for n in nodes_of(t.layout)} for label in "ab"]


def test_labels_that_outgrow_their_nodes_stay_apart():
    run = Labelled([[[1, 1], [6, 6, 6, 6], [1, 1]]], nodes=6, cores=4)
    a, b = run.nodes_by_label()
    assert (len(a), len(b), a & b) == (2, 2, set())
    assert nodes_of(run.state.tasks["0.2.0"].layout) == nodes_of(run.state.tasks["0.0.0"].layout)


def test_they_share_a_node_where_the_job_has_no_other():
    a, b = Labelled([[[1, 1], [6, 6]]], nodes=3, cores=4).nodes_by_label()
    assert a & b
