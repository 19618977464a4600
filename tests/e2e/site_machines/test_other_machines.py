"""Aurora and Polaris through PBS and PALS."""

import pytest

from tests.support import product
from tests.support.site_runs import ids, job_script, program, reporter, reports, resource


@pytest.mark.parametrize(("unit", "per_node"), [("tile", 12), ("gpu", 6)])
def test_aurora(site, unit, per_node):
    aurora = site("anl.aurora")
    task = {"command": reporter(), "ranks": 2 * per_node, "cores_per_rank": 8, "gpus_per_rank": 1}
    product.run({"resource": resource("anl.aurora", gpu_unit=unit), "tasks": [task]})
    lines = reports(product.inspect()["tasks"][0])
    assert [int(line["ze"]) for line in lines] == 2 * [*range(per_node)]
    assert {line["hierarchy"] for line in lines} == {"FLAT" if unit == "tile" else "COMPOSITE"}
    assert len({(line["host"], cpu) for line in lines for cpu in ids(line["cpus"])}) == 16 * len(lines)
    for line in lines:
        near = range(1, 52) if int(line["ze"]) < per_node // 2 else range(53, 104)
        assert all(cpu % 104 in near for cpu in ids(line["cpus"]))
    assert aurora.wait_until_empty() == []


def test_on_aurora_no_rank_sees_the_gpus_of_another_task(site):
    site("anl.aurora")
    show = program("show", 'echo "${ENSEMBLE_RANK:-0} $ZE_AFFINITY_MASK ${MPIR_CVAR_ENABLE_GPU-on}"')
    tasks = [
        {"command": show},
        {"command": show, "ranks": 2},
        {"command": show, "rank_groups": [{"ranks": 1}, {"ranks": 1, "gpus_per_rank": 1}]},
    ]
    product.run({"resource": resource("anl.aurora", nodes=1), "tasks": tasks})
    tasks = product.inspect()["tasks"]
    (own,) = tasks[2]["ranks"][1]["gpus"]
    assert [sorted(product.output(task).splitlines()) for task in tasks] == [
        ["0 9999 0"],
        ["0 9999 0", "1 9999 0"],
        [f"0 {own} on", f"1 {own} on"],
    ]


def test_polaris_runs_single_ranks_beside_mpi_and_needs_no_job_history(site):
    polaris = site("anl.polaris", history=False)
    single = {"command": reporter(together=8), "cores_per_rank": 8, "gpus_per_rank": 1}
    product.run(
        {"resource": resource("anl.polaris", nodes=2), "tasks": [single | {"ranks": 6}, single, single]}
    )
    lines = [line for task in product.inspect()["tasks"] for line in reports(task)]
    assert len({(line["host"], line["cuda"]) for line in lines}) == 8
    for line in lines:
        first = 24 - 8 * int(line["cuda"])
        assert ids(line["cpus"]) == [*range(first, first + 8), *range(first + 32, first + 40)]
        assert line["threads"] != "64"
    assert polaris.wait_until_empty() == []


def test_derecho_asks_for_its_gpu_nodes_by_their_chunks(site):
    site("ncar.derecho_gpu")
    task = {"command": reporter(), "ranks": 8, "cores_per_rank": 16, "gpus_per_rank": 1}
    product.run({"resource": resource("ncar.derecho_gpu"), "tasks": [task]})
    assert len({(line["host"], line["cuda"]) for line in reports(product.inspect()["tasks"][0])}) == 8
    assert "#PBS -l select=2:ncpus=64:ngpus=4\n" in job_script()
