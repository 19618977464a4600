import os
import subprocess

import pytest

from ensemble.worker.affinity import Affinity, cpu_list

OPEN = os.sched_getaffinity(0)


@pytest.fixture
def pid():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as process:
        yield process.pid


@pytest.mark.skipif(len(OPEN) < 2, reason="needs two CPUs")
def test_a_process_is_pinned_again_if_its_mask_has_been_reset(pid):
    affinity, cpu = Affinity(pid), min(OPEN)
    for _ in range(2):
        assert (affinity.pin([cpu]), os.sched_getaffinity(pid)) == ("", {cpu})
        os.sched_setaffinity(pid, OPEN)
    affinity.pin([cpu])
    assert (affinity.pin([]), os.sched_getaffinity(pid)) == ("", OPEN)


def test_every_task_hears_that_its_cpus_are_not_open(pid):
    affinity, wanted = Affinity(pid), [min(OPEN), 4000]
    problem = f"planned CPUs {min(OPEN)},4000, open CPUs {cpu_list(OPEN)}"
    assert [affinity.pin(wanted), affinity.pin(wanted)] == [problem, problem]
    assert os.sched_getaffinity(pid) == OPEN
