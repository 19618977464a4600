"""Holds all that the report has found out about a session, for its sections and its drawings."""

from collections import defaultdict
from itertools import groupby
from operator import attrgetter

from ensemble.session.directory import Session
from ensemble.views.accounts import in_all, settle
from ensemble.views.report.findings import chain, idle, usage
from ensemble.views.report.findings.entries import Entries
from ensemble.views.report.findings.failures import Failures
from ensemble.views.report.findings.history import History
from ensemble.views.spans import spans, tasks_shown


class Facts:
    def __init__(self, session: Session, now: float) -> None:
        history = History(session)
        self.session, self.now, self.observer = session, now, history.observer
        self.state, self.config = state, config = self.observer.state, self.observer.config
        self.submissions = history.submissions.all
        self.tasks = tasks_shown(state)
        self.jobs, self.attempts = spans(state, config, now)
        self.by_pool = settle(state, self.jobs, self.attempts, now)
        self.accounts = in_all(self.by_pool.values())
        self.in_job = {job: list(own) for job, own in groupby(self.attempts, key=attrgetter("job"))}
        backlog = history.backlog.steps()
        self.idle_of = {job: idle.divide(job, self.in_job.get(job, []), backlog) for job in self.jobs}
        self.idle: defaultdict[idle.Reason, float] = defaultdict(float)
        """The idle node seconds of all jobs, by reason."""
        for each in self.idle_of.values():
            for reason, seconds in each.seconds.items():
                self.idle[reason] += seconds
        self.chain = chain.longest_run(history, self.jobs, self.attempts)
        self.entries = Entries(state, self.tasks)
        self.usage = usage.by_entry(self.entries, self.attempts)
        self.failures = Failures(self.observer, self.attempts)
