"""What launchers print, and the order in which ranks report, as causes."""

import pytest

from ensemble.journal.records import PipelineAdded
from ensemble.journal.state import SessionState
from ensemble.model.shape import RankShape, Shape
from ensemble.model.task import PipelineSpec, StageSpec, TaskSpec
from ensemble.pilot import causes
from launch_methods.registry import METHODS
from tests.support.launch_harness import layout, recipe


def cause(status, stderr="", failures=(), method="srun", oom_node=None):
    spec = TaskSpec("t", Shape((RankShape(2),)), recipe("solver"))
    task = SessionState([PipelineAdded(0, PipelineSpec("p", (StageSpec("s", (spec,)),)))]).tasks["t"]
    report = "".join(f"command\t{rank}\tn{rank + 1}\t{code}\t\n" for rank, code in failures)
    ended = {"op": "ended", "id": 1, "status": status, "report": report, "stderr": stderr}
    return causes.interpret(ended, task, layout(n1=1, n2=1), METHODS[method], oom_node)[-1].end.cause


def place(found):
    return found.kind, found.rank, found.node


@pytest.mark.parametrize(
    ("method", "stderr", "remedy"),
    [
        (
            "srun",
            "srun: error: Unable to create step for job 7: Step limit reached for this job",
            "MaxStepCount",
        ),
        ("srun", "srun: error: task 0 launch failed: Error configuring interconnect", "--network=no_vni"),
        ("srun", "srun: error: task 0 launch failed: Error configuring interconnect", "max_multi_node"),
        ("pals", "No VNIs available in internal allocator", "--no-vni"),
        ("jsrun", "Error: Remote JSM server is not responding", "TMPDIR"),
        ("jsrun", "Failed to bind process to ERF smt array, err: Invalid argument", "jsrun_flags"),
    ],
)
def test_a_launchers_known_failure_has_its_remedy(method, stderr, remedy):
    found = cause(1, f"an error of no interest\n{stderr}\n", method=method)
    assert found.kind == "launcher"
    assert stderr[-20:] in found.message
    assert remedy in found.message


def test_a_rank_killed_with_its_wrapper_is_blamed_and_not_the_one_that_the_launcher_then_ended():
    stderr = "srun: error: n2: task 1: Killed\nsrun: error: n1: task 0: Exited with exit code 143\n"
    found = cause(143, stderr, failures=[(0, 143)])
    assert place(found) == ("signal", 1, "n2")
    assert "SIGKILL" in found.message


def test_a_rank_that_got_term_is_blamed_and_not_the_one_that_the_launcher_then_killed():
    stderr = "srun: error: n1: task 0: Exited with exit code 143\nsrun: error: n2: task 1: Killed\n"
    assert place(cause(143, stderr, failures=[(0, 143)])) == ("signal", 0, "n1")


def test_equal_failures_on_different_nodes_have_equal_messages():
    line = "srun: error: Task launch for StepId={} failed on node {}: Error configuring interconnect"
    one, other = cause(1, line.format("7.1", "n1")), cause(1, line.format("7.22", "n2"))
    assert one.message == other.message
    assert (one.node, other.node) == ("n1", "n2")


def test_srun_is_not_believed_when_it_has_lost_one_of_the_tasks_nodes():
    assert place(cause(0, "srun: error: Node failure on n2\n")) == ("node_lost", None, "n2")
    assert cause(0, "srun: error: Node failure on n9\n") is None


def test_the_rank_that_is_blamed_is_not_one_that_the_launcher_has_ended():
    assert place(cause(143, failures=[(0, 143), (1, 3)])) == ("exit", 1, "n2")
    assert place(cause(139, failures=[(1, 139), (0, 1)])) == ("signal", 1, "n2")


def test_a_rank_that_leaves_without_a_report_is_named_and_not_its_victims():
    killed = "srun: error: n1: task 0: Killed\n"
    left = (
        "slurmstepd: error:  mpi/pmix_v4: Error handler invoked: status = -61, source = [slurm.pmix.8.3:1]\n"
    )
    improper = "mpirun has exited due to process rank 1 with PID 0 on\nnode n2 exiting improperly. There are"
    for found in (cause(137, left + killed), cause(1, improper, method="mpirun")):
        assert place(found) == ("exit", 1, "n2") and "without MPI_Finalize" in found.message
    crash = "srun: error: n2: task 1: Segmentation fault (core dumped)\n"
    for found in (cause(139, crash + killed), cause(139, left + killed + crash)):
        assert place(found) == ("signal", 1, "n2") and "SIGSEGV" in found.message


def test_a_memory_kill_comes_before_the_errors_of_its_peers():
    assert place(cause(137, failures=[(0, 1), (1, 137)], oom_node="n2")) == ("out_of_memory", 1, "n2")
    said = "slurmstepd: error: Detected 1 oom_kill event in StepId=7.1.\nsrun: error: n2: task 1: Out Of Memory\n"
    assert place(cause(253, said)) == ("out_of_memory", 1, "n2")
