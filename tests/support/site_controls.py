"""What the stand-in sites and the real Flux and PBS beds have in common."""

import contextlib

import psutil

from tests.support.waiting import wait_for


class Switches:
    """Steers a site's commands through files in its `directory`, where they also note their calls."""

    def switch(self, name, on=True, text=""):
        """`hold`, `banner` or `outage`."""
        if on:
            (self.directory / name).write_text(text)
        else:
            (self.directory / name).unlink(missing_ok=True)

    def calls(self):
        file = self.directory / "calls"
        return file.read_text().splitlines() if file.exists() else []


class RealSite(Switches):
    """A real batch system. It has `live`, `hold`, and `is_of_a_job`, which looks at a process's variables."""

    def switch(self, name, on=True, text=""):
        if name == "hold":
            self.hold(on)
        else:
            super().switch(name, on, text)

    def wait_until_empty(self):
        """The command lines of what the jobs left running."""
        wait_for(lambda: not self.live(), "the site's jobs to end")
        with contextlib.suppress(AssertionError):
            wait_for(lambda: not self._leftovers(), "the jobs' processes to end", 3)
        return self._leftovers()

    def _leftovers(self):
        processes = (process.info for process in psutil.process_iter(["environ", "cmdline"]))
        return [" ".join(each["cmdline"]) for each in processes if self.is_of_a_job(each["environ"] or {})]
