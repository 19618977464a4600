"""`rp_sync_ranks` between hosts that each remember which names were missing."""

import os
from pathlib import Path

from tests.support import product
from tests.support.needs import need, unavailable
from tests.support.resources import SLURM

# Each rank is the late one once, so that the other has looked for it in vain.
MEETINGS = "for late in 0 1; do ((RP_RANK != late)) || sleep 0.3; rp_sync_ranks $late; done; echo passed"


def test_a_barrier_waits_for_no_cache(own_slurm, monkeypatch, tmp_path):
    """The caches last for longer than the tasks may, so one wait for a cache fails the run."""
    need("bindfs")
    if not os.path.exists("/dev/fuse"):
        unavailable("needs /dev/fuse")
    monkeypatch.setenv("TESTBED_CACHE_SECONDS", "600")
    monkeypatch.setenv("TESTBED_CACHE_DATA", "yes")
    own_slurm(cached=tmp_path)
    Path("meet.sh").write_text(MEETINGS)
    commands = {
        "written": MEETINGS,
        "sourced": f"source {tmp_path}/meet.sh",
        "absent": "if ((RP_RANK)); then rp_sync_ranks a; else sleep 0.3; fi",
    }
    tasks = [
        {"name": name, "command": command, "ranks": 2, "ranks_per_node": 1, "timeout": 25}
        for name, command in commands.items()
    ]
    product.run({"resource": SLURM, "on_failure": "continue", "tasks": tasks}, status=1)
    ended = product.tasks()
    assert [product.output(ended[name]) for name in ("written", "sourced")] == ["passed\n" * 2] * 2
    assert "has ended without coming here" in Path(ended["absent"]["stderr"]).read_text()
