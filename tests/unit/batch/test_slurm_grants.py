"""From Slurm's description of a job to its GPUs, and to what a step asks for, in the spellings of several releases."""

import pytest

from ensemble.batch import slurm_grants, slurm_text


def grant(request, granted, configured="gpu:4", shared="OK"):
    kind = slurm_text.node_kind("2", "4", "2", "16000", configured)
    job = f"NodeList=n1\n OverSubscribe={shared}\n   Nodes=n1 CPU_IDs=0-3 Mem=900 {granted}\n {request}\n"
    found = slurm_grants.grants(job, {"n1": kind}, lambda: True)["n1"]
    return found.gpus, dict(found.gres)


@pytest.mark.parametrize(
    ("asked", "granted", "gpus", "gres"),
    [
        ("TresPerTask=gres:gpu:1", "GRES=gpu:4(IDX:0-3)", (0, 1, 2, 3), {"gpu": 4}),
        ("TresPerTask=cpu=2,gres/gpu=1", "GRES=gpu:a100:2(IDX:1,3)", (1, 3), {"gpu": 2}),
        ("TresPerNode=gres/gpu:2", "GRES=gpu:4(IDX:0-3)", (0, 1), {"gpu": 2}),
        ("TresPerNode=gres/gpu", "GRES=gpu:4(IDX:0-3)", (0,), {"gpu": 1}),
        ("TresPerNode=gres/gpu:3g.20gb=1", "GRES=gpu:3g.20gb:1(IDX:2)", (2,), {"gpu:3g.20gb": 1}),
        ("TresPerNode=gpu:2", "GRES_IDX=gpu(IDX:2-3)", (2, 3), {"gpu": 2}),
        ("TresPerNode=gres/gpu:1,gres/nic:2", "GRES=gpu:1(IDX:3),nic:2(IDX:0-1)", (3,), {"gpu": 1, "nic": 2}),
        ("TresPerNode=gres:gpu:4", "GRES=gpu(CNT:4)", (0, 1, 2, 3), {"gpu": 4}),
        ("TresPerNode=gres:gpu:2", "GRES=gpu(CNT:2)", (), {}),
        ("", "GRES=", (), {}),
    ],
)
def test_the_gpus_of_a_grant(asked, granted, gpus, gres):
    assert grant(asked, granted) == (gpus, gres)


def test_where_slurm_hands_out_no_gpus_the_machine_file_decides():
    assert grant("", "GRES=", configured="(null)") == (None, {})


def test_types_are_named_in_an_exclusive_job_and_not_in_a_shared_one():
    both = (
        "TresPerNode=gres:gpu:3",
        "GRES=gpu:a100:2(IDX:0-1),gpu:t4:2(IDX:2-3)",
        "gpu:a100:2(S:0),gpu:t4:2(S:1)",
    )
    assert grant(*both, shared="NO") == ((0, 1, 2), {"gpu:a100": 2, "gpu:t4": 1})
    assert grant(*both) == ((0, 1, 2), {"gpu": 3})
