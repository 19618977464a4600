"""`flux getattr jobid|rank|size|security.owner`."""

import os
import sys

from tests.support.standins.flux import Instance
from tests.support.standins.flux_batch import connect, job_id, own_job


def main(argv):
    if argv in (["rank"], ["size"]):
        instance = Instance.connect()
        print(instance.rank if argv == ["rank"] else len(instance.hosts))
        return 0
    connect(["getattr", *argv])
    job = own_job()
    attributes = {
        "security.owner": os.getuid() + (not os.environ.get("FLUX_URI")),
        "jobid": job and job_id(job),
    }
    if len(argv) != 1 or attributes.get(argv[0]) is None:
        sys.exit(f"flux-getattr: {' '.join(argv)}: No such file or directory")
    print(attributes[argv[0]])
    return 0
