"""Ranks that differ or share, through each site's own batch system and launcher."""

from collections import Counter

import pytest

from tests.support import product
from tests.support.site_runs import ids, job_script, program, reporter, reports, resource


@pytest.mark.parametrize(
    ("machine", "gpus"), [("ornl.summit", 6), ("anl.polaris", 4), ("anl.aurora", 12), ("llnl.tuolumne", 4)]
)
def test_rank_groups_under_a_prefix(site, machine, gpus):
    site(machine)
    container = program("container", 'export INSIDE=$1; shift; exec "$@"')
    say = "echo $ENSEMBLE_RANK/$ENSEMBLE_RANKS {} $INSIDE ${{ROLE:-none}} $OMP_NUM_THREADS"
    lead = {"command": program("lead", say.format("lead")), "cores_per_rank": 2, "threads_per_rank": 2}
    crew = {"ranks": gpus, "gpus_per_rank": 1, "environment": {"ROLE": "solver"}}
    task = {
        "command": program("crew", say.format("crew")),
        "prefix": f"{container} image.sif",
        "rank_groups": [lead, crew],
    }
    product.run({"resource": resource(machine, nodes=1), "tasks": [task]})
    (ran,) = product.inspect()["tasks"]
    size = 1 + gpus
    assert set(product.output(ran).splitlines()) == {
        f"0/{size} lead image.sif none 2",
        *(f"{rank}/{size} crew image.sif solver 1" for rank in range(1, size)),
    }
    assert sorted(rank["gpus"] for rank in ran["ranks"]) == [[], *([gpu] for gpu in range(gpus))]


def test_shares_several_gpus_and_visibility_on_polaris(site):
    site("anl.polaris")
    kinds = {
        "quarter": {"ranks": 16, "gpus_per_rank": 0.25},
        "third": {"ranks": 12, "gpus_per_rank": "1/3"},
        "rounded": {"ranks": 12, "gpus_per_rank": 0.33},
        "pairs": {"ranks": 2, "gpus_per_rank": 2},
        "peers": {"ranks": 4, "gpus_per_rank": 1, "gpu_visibility": "node"},
    }
    command = reporter()
    tasks = [{"name": name, "command": command, **kind} for name, kind in kinds.items()]
    done = product.run({"resource": resource("anl.polaris", nodes=1), "tasks": tasks})
    seen = {name: Counter(line["cuda"] for line in reports(task)) for name, task in product.tasks().items()}
    assert seen["quarter"] == dict.fromkeys("0123", 4)
    assert seen["third"] == seen["rounded"] == dict.fromkeys("0123", 3)
    assert sorted(sorted(ids(visible)) for visible in seen["pairs"]) == [[0, 1], [2, 3]]
    assert {frozenset(ids(visible)) for visible in seen["peers"]} == {frozenset(range(4))}
    # The site wants MPS for shared GPUs, and this computer has none.
    assert "MPS could not be started" in done.stderr


def test_memory_and_ranks_per_node_spread_a_task(site):
    site("ornl.summit")
    command = reporter()
    tasks = [
        {"name": "large", "command": command, "ranks": 4, "mem_per_process": 200_000},
        {"name": "sparse", "command": command, "ranks": 5, "ranks_per_node": 3},
    ]
    product.run({"resource": resource("ornl.summit"), "tasks": tasks})
    assert "#BSUB -nnodes 2\n" in job_script()
    hosts = {name: Counter(line["host"] for line in reports(task)) for name, task in product.tasks().items()}
    assert {name: list(counts.values()) for name, counts in hosts.items()} == {
        "large": [2, 2],
        "sparse": [3, 2],
    }
