from pytest import approx

from ensemble.journal import node_hours, records
from ensemble.journal.jobs import Job
from ensemble.journal.pools import JobSize
from ensemble.model.cause import Cause
from ensemble.model.job import JobHandle, closing_seconds

HOUR = 3600


def queued(size):
    return Job(1, 0, "jobs/1", handle=JobHandle("slurm", "7"), size=size)


def running(size, nodes, setup=0, minutes=None, allocated=None):
    """Returns a job that has got its nodes at the time 1000."""
    job, left = queued(size), 60 * (minutes or size.minutes) - setup
    job.apply(
        records.PilotStarted(1000 + setup, "n0", 1000 + setup + left - closing_seconds(left), allocated)
    )
    job.apply(records.NodesReady(1001 + setup, tuple(f"n{i}" for i in range(nodes))))
    return job


def test_a_queued_job_has_used_nothing_and_may_use_all():
    job = queued(JobSize(4, 30, node_share=0.5))
    assert (node_hours.used([job], 9999), node_hours.committed([job], 9999)) == (0, 1)


def test_a_job_is_billed_from_before_its_pilot_until_each_node_is_released():
    job = running(JobSize(4, 120), 4, setup=900)
    job.apply(records.NodesReleased(1000 + HOUR / 2, ("n2", "n3")))
    assert node_hours.used_by(job, 1000 + HOUR) == approx(3)
    assert node_hours.most_for(job, 1000 + HOUR) == approx(5)
    job.apply(records.JobEnded(1000 + HOUR))
    assert node_hours.most_for(job, 99 * HOUR) == approx(3)


def test_a_job_in_a_gap_can_cost_only_what_it_has_got():
    job = running(JobSize(8, 240, min_nodes=2, min_minutes=30), 3, setup=20, minutes=60)
    assert node_hours.most_for(job, 1100) == approx(3, abs=0.001)


def test_a_long_setup_counts_although_the_job_may_have_got_fewer_minutes():
    job = running(JobSize(1, 240, min_minutes=30), 1, setup=200, minutes=60, allocated=1003)
    assert node_hours.most_for(job, 1300) == approx(1, abs=0.001)


def test_an_end_that_is_noticed_days_later_costs_no_more_than_the_walltime():
    job = running(JobSize(2, 60), 2)
    job.apply(records.JobEnded(99 * HOUR, Cause("node_lost", "")))
    assert node_hours.used_by(job, 100 * HOUR) == approx(2)


def test_a_failed_setup_has_cost_something_and_a_cancel_in_the_queue_nothing():
    costs = {}
    for kind in ("pilot", "walltime", "canceled"):
        job = queued(JobSize(6, 60))
        job.apply(records.JobEnded(60, Cause(kind, "")))
        costs[kind] = node_hours.most_for(job, 60)
    assert costs == {"pilot": approx(0.1), "walltime": 6, "canceled": 0}


def test_a_joined_job_counts_against_no_budget():
    job = running(JobSize(2, 60), 2)
    job.is_joined = True
    assert node_hours.used_by(job, 1000 + HOUR) == approx(2)
    assert node_hours.committed([job], 1000 + HOUR) == 0
