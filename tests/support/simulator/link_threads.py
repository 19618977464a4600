"""Runs the two threads of a pilot's `Link` as simulated ones."""

from greenlet import getcurrent

_LONGEST_OVERSLEEP = 8
"""Less than a coordinator may be silent before another takes its role."""


class LinkThreads:
    """Stands for its namesake in `ensemble/pilot/link_threads.py`."""

    def __init__(self, world, process, link, post):
        self._world, self._link = world, link
        self._following = process.start_thread(lambda: self._run(link.follow, post), _LONGEST_OVERSLEEP)
        self._duties = process.start_thread(lambda: self._run(link.do_duties), _LONGEST_OVERSLEEP)

    def wake(self, has_duties):
        self._following.wake()
        if has_duties:
            self._duties.wake()

    def stop(self):
        self._link.stop.set()
        self.wake(has_duties=True)
        pause = 0.05
        while not (self._following.dead and self._duties.dead):
            getcurrent().pause(pause := min(2 * pause, 10))

    def _run(self, work, *arguments):
        try:
            work(*arguments)
        except Exception as error:  # It would end the job, as the pilot's own fault.
            self._world.fail(f"{type(error).__name__}: {error}")
