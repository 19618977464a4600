"""Decides which faults a seed has, and when, and counts them."""

from collections import Counter

EVENTS = (
    "killed process", "crashed node", "stalled call", "frozen pilot", "lost node", "scancel", "preemption",
    "suspension", "changed limit", "clock jump", "full disk", "Ctrl-C", "cancel", "cancel of tasks", "rival resume",
    "status", "submit",
)  # fmt: skip
"""What can come at any step of any process."""

_CHANCES = {
    "torn write": 0.02,
    "repeated rename": 0.05,
    "silent batch system": 0.2,
    "refused submission": 0.05,
    "unconfirmed submission": 0.05,
    "other jobs of the user": 0.3,
    "failed scancel": 0.2,
    "error in the pilot": 0.01,
    "failed task": 0.2,
    "failed staging": 0.1,
    "hanging task": 0.3,
    "repeated event": 0.1,
    "failed callback": 0.1,
    "suspended pipeline": 0.3,
}
"""What can come at one kind of step, with its chance there."""


CONSEQUENCES = (
    "killed pilot", "killed client", "lost unsynced data", "failed sync", "hidden file", "shorter file", "older file",
    "successor", "successor that takes over", "withdrawn job",
    "walltime", "killed at the walltime", "exit 0 when cut off", "start by a worker", "reader of a summary",
    "edit", "edit of a live job", "edit of a queued job", "edit of an ended session", "edit without a job",
    "refused edit", "grace time", "moved result", "job for a submit", "replaced job",
    "limit on jobs", "job without sbatch", "copy that is held back", "packed copy",
)  # fmt: skip
"""What is counted too, though it follows from the others or from the workflow."""

WITH_POOLS = (
    "joined job",
    "shrinking",
    "hand-over",
    "role taken from a living pilot",
    "role taken from a dead pilot",
    "recalled task",
    "jobs side by side",
)
"""What is counted only in sessions with pools."""

KINDS = frozenset((*EVENTS, *_CHANCES, *CONSEQUENCES, *WITH_POOLS))


class Faults:
    """Gives each seed only some kinds of fault, so that a rare mixture is not drowned by all the others."""

    def __init__(self, random, log):
        self._random, self._log = random, log
        self.counts = Counter()
        self.are_on = True
        self.events = [kind for kind in EVENTS if random.random() < 0.3] or [random.choice(EVENTS)]
        self.event_chance = random.choice([0.004, 0.008, 0.02])
        self.events_left = 0
        self.switch_chance = random.choice([0.03, 0.1, 0.4])
        """The chance that others run before a call takes effect."""
        self.lag = random.choice([0, 0, 0.5, 3, 30, 60])
        """For how many seconds a node may believe what it has seen of a file."""
        self._chances = {kind: chance for kind, chance in _CHANCES.items() if random.random() < 0.3}

    def happens(self, kind):
        assert kind in KINDS, kind
        if kind in self._chances and self._random.random() < self._chances[kind]:
            self.note(kind)
            return True
        return False

    def note(self, kind):
        assert kind in KINDS, kind
        self.counts[kind] += 1
        self._log("FAULT", kind)

    def stop(self):
        self.are_on, self.events_left, self.lag, self._chances = False, 0, 0, {}
