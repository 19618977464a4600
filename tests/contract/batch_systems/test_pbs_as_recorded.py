"""The PBS under test, real or stand-in, replies as a real OpenPBS was recorded to."""

import json
import subprocess
from pathlib import Path

from tests.support.product import ROOT
from tests.support.waiting import wait_for

RECORDED = json.loads((ROOT / "tests/support/data/openpbs-replies.json").read_text())


def test_the_pbs_under_test_fails_as_the_recorded_one_did(site):
    pbs = site("anl.polaris")
    pbs.switch("hold")

    def ask(*argv):
        return subprocess.run(argv, capture_output=True, text=True, check=False)

    def submit(option):
        Path("j.sh").write_text(f"#PBS -A ABC123 -l walltime=5:00,filesystems=home\n#PBS {option}\n")
        return ask("qsub", "j.sh")

    job = submit("-q debug").stdout.strip()
    unknown = f"999{job}"
    ask("qdel", job)
    wait_for(lambda: not pbs.live(), "the job to end")
    replies = {
        "qsub-bad-queue": submit("-q nope"),
        "qdel-finished": ask("qdel", job),
        "qdel-unknown": ask("qdel", unknown),
        "qstat-finished": ask("qstat", "-f", "-F", "json", job),
        "qstat-unknown": ask("qstat", "-f", "-F", "json", unknown),
    }
    site("anl.polaris", history=False)
    replies["qstat-x-no-history"] = ask("qstat", "-x", "-f", "-F", "json", job)
    for name, done in replies.items():
        recorded = RECORDED[name]
        words = done.stderr.replace(unknown, job).replace(job, recorded["command"].split()[-1])
        assert (done.returncode, words) == (recorded["status"], recorded["stderr"]), name
        assert ('"pbs_version"' in done.stdout) == ("stdout" in recorded), name
