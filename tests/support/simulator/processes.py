"""Runs blocking code as simulated processes. Each thread is a greenlet, so only the seed decides whose turn it is."""

import math

from greenlet import getcurrent, greenlet

_FIRST_OVERSLEEP = 0.5
_LONGEST_OVERSLEEP = 60


class Killed(BaseException):
    """Unwinds a dead process. Each call to the outside raises it again, so no handler has an effect."""


class Process:
    """Has threads, which end when the first of them does or when the process is killed."""

    def __init__(self, timeline, role, node, number):
        self.timeline, self.role, self.node = timeline, role, node
        self.id = f"{node.name}:{number}:0"
        self.is_alive, self.has_crashed = True, False
        self.frozen_until = 0.0
        self.on_exit = []
        self.threads = []

    def __str__(self):
        return f"{self.role} {self.id}"

    def start_thread(self, work, longest_oversleep=_LONGEST_OVERSLEEP):
        self.threads.append(Thread(self, work, longest_oversleep))
        return self.threads[-1]

    def end(self):
        """Ends the process at once, as `kill -9` does."""
        if self.is_alive:
            self.is_alive = False
            for thread in self.threads:
                self.timeline.after(0, thread.unwind)
            for act in self.on_exit:
                act()


class Thread(greenlet):
    """Runs `work` between the pauses that it makes. An exception in it is raised where the timeline is run."""

    def __init__(self, process, work, longest_oversleep):
        super().__init__(parent=_outermost())
        self.process, self._work, self._timeline = process, work, process.timeline
        self._turn = 0
        """Counts the times for which it was scheduled. Only the latest counts."""
        self._wakeable_from = math.inf
        self._oversleep, self._longest_oversleep = _FIRST_OVERSLEEP, longest_oversleep
        self._schedule(0)

    def run(self):
        try:
            self._work()
        except Killed:
            return
        if self is self.process.threads[0]:
            self.process.end()

    def pause(self, seconds):
        """Lets the others run for so long."""
        self.check_alive()
        self._schedule(seconds)
        self.parent.switch()

    def wait(self, seconds, at_least=0.0):
        """Pauses for so long, or until `wake`."""
        self._wakeable_from = self._timeline.now + at_least
        self.pause(seconds)

    def sleep(self, seconds):
        """Pauses for so long, and ever longer while nobody calls `wake`, since polls that find nothing only cost."""
        oversleep, self._oversleep = self._oversleep, min(4 * self._oversleep, self._longest_oversleep)
        self.wait(max(seconds, oversleep), at_least=seconds)

    def wake(self, delay=0.0):
        self._oversleep = _FIRST_OVERSLEEP
        if self._wakeable_from != math.inf:
            self._schedule(max(delay, self._wakeable_from - self._timeline.now))
            self._wakeable_from = math.inf

    def check_alive(self):
        if not self.process.is_alive:
            raise Killed

    def unwind(self):
        if self:  # It has begun, and not ended.
            self.throw(Killed)

    def _schedule(self, seconds):
        self._turn += 1
        self._timeline.after(seconds, self._resume, self._turn)

    def _resume(self, turn):
        if turn != self._turn or not self.process.is_alive:
            return
        if (left := self.process.frozen_until - self._timeline.now) > 1e-6:
            self._schedule(left)
        else:
            self._wakeable_from = math.inf
            self.switch()


def _outermost():
    found = getcurrent()
    while found.parent is not None:
        found = found.parent
    return found
