"""The cause for a pilot that was killed before it had closed its journal."""

import pytest

from ensemble.batch.base import JobStatus
from ensemble.journal.jobs import Job
from ensemble.model.job import JobHandle
from ensemble.session.directory import Session
from ensemble.session.liveness import post_mortem


@pytest.mark.parametrize(
    ("what", "reason", "kind"),
    [
        ("JOB 11", "", "canceled"),
        ("JOB 11", " DUE TO TIME LIMIT", "walltime"),
        ("JOB 11", " DUE TO PREEMPTION", "preempted"),
        ("JOB 10", "", "pilot"),
        ("STEP 11.0", "", "pilot"),
    ],
)
def test_slurms_words_in_the_log_give_the_cause(tmp_path, what, reason, kind):
    log = tmp_path / "pilot.log"
    log.write_text(f"slurmstepd: error: *** {what} ON node1 CANCELLED AT 2026-01-01T13:35:56{reason} ***\n")
    job = Job(1, 0, "jobs/1", handle=JobHandle("slurm", "11"), started=1)
    cause = post_mortem(Session(tmp_path), job, JobStatus("ended"))
    assert cause.kind == kind
