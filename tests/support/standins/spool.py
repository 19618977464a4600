"""What the batch stand-ins share: the directory in `STANDIN_SPOOL`, which plays the system's server.

site.json   the site's rules: see `sites.py`
ID/         a job: `job.json`, its script, and `cancel`, `expire`, `preempt` or `requeue` once that is asked for
hold        while it exists, no job starts
banner      printed before every reply, as a site's wrapper would
outage      while it exists, the server does not answer
mute        while it exists, a job is taken, and the reply with its id is lost
calls       one line for each command
"""

import json
import os
import subprocess
import sys
import time
from contextlib import suppress
from itertools import count
from pathlib import Path


class Job:
    """Its record has `state`: queued, running or ended; then `status`, and `ending`: what was asked for, or None.

    After `requeue` it is queued again, for good, with `is_requeued`.
    """

    def __init__(self, directory):
        self.directory = Path(directory)
        self.number = int(self.directory.name)
        self.script = self.directory / "script"

    def read(self):
        return json.loads((self.directory / "job.json").read_text())

    def update(self, **fields):
        record = self.read() if (self.directory / "job.json").exists() else {}
        (self.directory / "job.new").write_text(json.dumps(record | fields))
        (self.directory / "job.new").rename(self.directory / "job.json")

    def awaited(self):
        """The jobs for which it still waits."""
        own = self.read()

        def has_released(record):
            is_enough = "started" in record or not own.get("is_released_by_runs_only")
            return record["state"] == "ended" and is_enough

        earlier = (Job(self.directory.with_name(str(number))) for number in own.get("after", ()))
        return [each for each in earlier if not has_released(each.read())]

    def ask(self, ending):
        (self.directory / ending).touch()

    def seconds_left(self):
        record = self.read()
        return record["seconds"] and max(0, int(record["started"] + record["seconds"] - time.time()))


class Spool:
    def __init__(self, directory=None):
        self.directory = Path(directory or os.environ["STANDIN_SPOOL"])
        self.site = json.loads((self.directory / "site.json").read_text())

    @classmethod
    def connect(cls, argv, unreachable):
        """Begins a command's reply. In an outage the command ends here, with the words `unreachable`."""
        spool = cls()
        with (spool.directory / "calls").open("a") as calls:
            calls.write(" ".join(argv) + "\n")
        with suppress(FileNotFoundError):
            for stream in (sys.stdout, sys.stderr):
                print((spool.directory / "banner").read_text(), file=stream, flush=True)
        if (spool.directory / "outage").exists():
            sys.exit(unreachable)
        return spool

    def jobs(self):
        return sorted(
            (Job(path.parent) for path in self.directory.glob("*/job.json")), key=lambda j: j.number
        )

    def find(self, number):
        return next((job for job in self.jobs() if str(job.number) == str(number)), None)

    def live(self):
        return [job for job in self.jobs() if job.read()["state"] != "ended"]

    def is_full(self):
        """Whether the user has as many jobs as the site's `max_jobs`."""
        return len(self.live()) >= self.site.get("max_jobs", 1000)

    def reply(self, text):
        """Ends a submission that has queued a job."""
        if (self.directory / "mute").exists():
            sys.exit("the request timed out")
        print(text)

    def nodes(self, wanted):
        """Not in the order of their names, which no system promises."""
        names = [f"{self.site['prefix']}{number}" for number in range(1, wanted + 1)]
        return names if self.site["system"] == "flux" else names[::-1]

    def new_job(self, script):
        for number in count(4101):
            with suppress(FileExistsError):
                (self.directory / str(number)).mkdir()
                break
        job = Job(self.directory / str(number))
        job.script.write_text(script)
        job.script.chmod(0o700)
        return job

    def enqueue(self, job, **record):
        """The fields are those that `runner.py` reads, and any that the system's own commands want back."""
        job.update(state="queued", **record)
        with (job.directory / "runner.log").open("w") as log:
            subprocess.Popen(
                [sys.executable, "-S", "-m", "tests.support.standins.runner", job.directory],
                cwd=Path(__file__).resolve().parents[3],
                env={},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
