"""Chooses the rules and habits of a seed's site."""

from random import Random

from msgspec.structs import replace

_SHORT_QUEUE, _LONG_QUEUE = (0, 0, 0.3, 3), (0, 3, 40, 900)


class Site:
    """Holds what the batch system enforces, of which the machine file may know only a part."""

    def __init__(self, seed):
        random = Random(f"site {seed}")
        self.most_jobs = random.choice([0, 0, 0, 0, 1, 2, 3])
        """How many jobs the user may have, queued or running. 0 is no limit."""
        self._tells_the_limit = random.random() < 0.5
        self.jobs_lack_sbatch = random.random() < 0.1
        """Whether no job can submit, whatever the machine file says."""
        self.queue_seconds = _LONG_QUEUE if random.random() < 0.2 else _SHORT_QUEUE
        """How long a job may wait once it is free to start."""

    def described(self, request):
        """Returns a job's request with what the machine file knows of the site."""
        return replace(request, max_submitted=self.most_jobs * self._tells_the_limit)
