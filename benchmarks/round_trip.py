"""Times an `Executor`'s round trips with its session on real NFS, and on a local disk.

Needs root, Slurm and QEMU. It boots a guest that has an NFS server. There the script and the job's node each mount the
export with NFS 3's default options, so each has a cache of its own.
"""

import argparse
import json
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from statistics import median

from comparison.bed import SLURM_TESTBED
from comparison.options import absolute, count
from comparison.results import table

PLACES = {"local disk": "/srv/local", "NFS": "/srv/nfs"}
# Some calls follow a pause, since the script and the pilot look less often when nothing has happened for a while.
CALLS = """\
import json, sys, time
from ensemble import Executor

seconds = []
with Executor("generic.slurm", nodes=1, walltime=30) as pool:
    pool.submit(abs, 0).result()
    for number in range(int(sys.argv[1])):
        time.sleep(number % 4)
        start = time.monotonic()
        assert pool.submit(abs, -number).result() == number
        seconds.append(time.monotonic() - start)
print(json.dumps(seconds))
"""
GUEST = """\
set -e
mkdir {places}
TESTBED_CACHED=/srv/nfs TESTBED_NFS=/srv/export {bed} up /srv/bed 1
eval "$({bed} env /srv/bed)"
for place in {places}; do
    (cd $place && {bed} login /srv/bed {python} {share}/calls.py {calls} >{share}/${{place##*/}}.json)
done
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=count, default=24)
    parser.add_argument(
        "--guest",
        type=absolute,
        default="~/.cache/ensemble/guest",
        metavar="DIR",
        help="for the guest's files",
    )
    options = parser.parse_args()
    shutil.rmtree(share := options.guest / "share", ignore_errors=True)
    share.mkdir(parents=True)
    (share / "calls.py").write_text(CALLS)
    paths = {"bed": SLURM_TESTBED, "python": sys.executable, "share": share}
    (script := share / "script.sh").write_text(
        GUEST.format(
            places=" ".join(PLACES.values()),
            calls=options.calls,
            **{name: shlex.quote(str(path)) for name, path in paths.items()},
        )
    )
    if subprocess.run([SLURM_TESTBED.with_name("numa-guest"), options.guest, script], check=False).returncode:
        sys.exit("error: the runs in the guest have failed")
    times = {
        title: json.loads((share / f"{Path(place).name}.json").read_text()) for title, place in PLACES.items()
    }
    rows = [[title, f"{median(each):.2f}", f"{max(each):.2f}"] for title, each in times.items()]
    print(table(["Session on", "Median s", "Longest s"], rows))
    more = max(times["NFS"]) - median(times["local disk"])
    print(f"The longest on NFS takes {more:.2f} s more than the median on a local disk (target: under 1).")


if __name__ == "__main__":
    main()
