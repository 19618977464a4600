"""A pilot's last commit, when another process commits at the same time."""

import pytest

from ensemble.journal import records
from ensemble.journal.disk import Disk
from ensemble.journal.writer import Superseded
from ensemble.model.job import JobHandle
from ensemble.pilot.journal_keeper import JournalKeeper
from ensemble.session.directory import Session
from ensemble.session.host import Host
from ensemble.session.ownership import SessionJournal
from tests.support.simulator.played_session import Simulation
from tests.support.simulator.specs import bag, task


class RacingDisk(Disk):
    """Lets `rival` commit after the next rename, which NFS then repeats."""

    rival = None

    def rename(self, old, new):
        super().rename(old, new)
        if self.rival:
            self.rival()
            super().rename(old, new)


@pytest.fixture
def pilot():
    """Returns a started pilot's keeper, its disk, and a function that commits as a client."""
    played = Simulation(bag(task("t"))).start().stop()
    played.record(
        records.SessionResumed(0),
        records.JobRequested(0, 2, "jobs/2"),
        records.JobSubmitted(0, JobHandle("slurm", "2"), job=2),
    )
    host = Host()
    host.disk = RacingDisk()
    journal = SessionJournal(Session(played.session.directory, host))
    keeper = JournalKeeper(journal, records.PilotStarted(0, "node", job=2))

    def commit_as_client():
        SessionJournal(played.session).commit(lambda: [records.RequestAnswered(0, "client", 1)])

    return keeper, host.disk, commit_as_client


def test_the_job_s_end_counts_although_a_client_has_committed_before_its_rename_was_repeated(pilot):
    keeper, disk, commit_as_client = pilot
    disk.rival = commit_as_client
    keeper.append([records.JobEnded(0, job=2)])
    keeper.finish()
    assert keeper.is_whole


def test_the_job_s_end_does_not_count_if_the_session_was_taken_over_before_it(pilot):
    keeper, _, commit_as_client = pilot
    commit_as_client()
    keeper.append([records.JobEnded(0, job=2)])
    with pytest.raises(Superseded):
        keeper.finish()


def test_a_pilot_whose_job_goes_on_stops_even_if_its_records_count(pilot):
    keeper, disk, commit_as_client = pilot
    disk.rival = commit_as_client
    keeper.append([records.RequestAnswered(0, "another", 1)])
    with pytest.raises(Superseded):
        keeper.commit()
