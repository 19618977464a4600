"""The text that launch methods produce. `UPDATE_GOLDEN=1` rewrites the golden files; read the diff."""

import os
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest

from launch_methods import mps
from launch_methods.base import LaunchRequest, Settings, Site
from launch_methods.launch import call_lines, render_launch
from launch_methods.layout import Layout, NodeRun, Slot
from launch_methods.mpirun import Hydra, OpenMpi5
from launch_methods.recipe import ForRank, Program, Recipe
from launch_methods.registry import METHODS
from tests.support.launch_harness import layout, node, recipe, run_here
from tests.support.needs import need

GOLDEN = Path(__file__).parent / "golden"
ALL = {**METHODS, "mpirun5": OpenMpi5(), "hydra": Hydra()}
SITE = Site(Settings("any"), dict.fromkeys(("n1", "n2", "n3"), node()), "/run", "/home/me")
SHARED_GPU = (Slot((0, 1, 2, 3)), Slot((8, 9), (2,), 1), Slot((10, 11), (2,), 1))
WHOLE_NODE = tuple(Slot(tuple(range(8 * i, 8 * i + 8)), (2 * i,)) for i in range(2))
LAYOUTS = {
    "one rank": layout(n2=1),
    "uneven nodes": layout(n1=3, n3=1),
    "a lead rank, and two that share a GPU": Layout((NodeRun(("n1", "n2"), SHARED_GPU),)),
    "whole nodes": Layout((NodeRun(("n2", "n3"), WHOLE_NODE),)),
}
PLAIN = recipe("./md", "-in", "run 1.in")
FULL = Recipe(
    (Program("./lead", threads=0), Program("A=1 ./crew --fast", ("$CASE",), (("ROLE", "crew"),))),
    environment=(("CASE", "$HOME/case"),),
    pre_launch=("date",),
    pre_exec=("module load md",),
    post_exec=("rm -f scratch",),
    post_launch=("date",),
    exec_scope="task",
    openmp=True,
    prefix="apptainer exec --nv image.sif",
)
RANKS = recipe(
    "./md", pre_exec=(ForRank(0, "./unpack"), "rp_sync_ranks unpacked"), post_exec=(ForRank(3, "date"),)
)


def request_for(where, what=FULL):
    return LaunchRequest("task.0", "/run/task.0", what, where, {"ENSEMBLE_TASK": "melt/run/md"})


def as_text(call):
    files = (f"--- {path}\n{text}" for path, text in call.files.items())
    return "\n".join([*call_lines(call), ""]) + "".join(files)


def check(name, text):
    if os.environ.get("UPDATE_GOLDEN"):
        (GOLDEN / name).write_text(text)
    assert text == (GOLDEN / name).read_text()


@pytest.mark.parametrize("name", ALL)
def test_calls(name):
    method, sections = ALL[name], {}
    site = replace(SITE, service="/run/service") if name in ("prun", "flux") else SITE
    for title, where in LAYOUTS.items():
        refusal = method.refusal(where, site)
        sections[title] = f"{refusal}\n" if refusal else as_text(method.call(request_for(where), site))
    if workers := method.workers(site, ["python3", "worker.py"], list(site.nodes)):
        sections["workers"] = as_text(workers)
    for batch_system in ("flux", "slurm", "lsf") if name == "flux" else ("lsf",):
        if service := method.service(site, batch_system, "/run/service"):
            scripts = {path: text for path, text in service.call.files.items() if not path.endswith(".py")}
            title = f"service under {batch_system}, ready with {service.ready}"
            sections[title] = as_text(replace(service.call, files=scripts))
    check(f"{name}.txt", "\n".join(f"=== {title}\n{text}" for title, text in sections.items()))


@pytest.mark.parametrize(
    ("file", "name", "what", "where"),
    [
        ("plain.rank.sh", "srun", PLAIN, "uneven nodes"),
        ("full.rank.sh", "jsrun_flags", FULL, "a lead rank, and two that share a GPU"),
        ("ranks.rank.sh", "srun", RANKS, "whole nodes"),
        ("ranks.launch.sh", "srun", RANKS, "whole nodes"),
        ("full.launch.sh", "pals", FULL, "a lead rank, and two that share a GPU"),
    ],
)
def test_scripts(file, name, what, where):
    files = render_launch(ALL[name], request_for(LAYOUTS[where], what), SITE).files
    check(file, files["/run/task.0/task.0." + file.partition(".")[2]])


def test_shellcheck_finds_no_fault(tmp_path):
    need("shellcheck")
    scripts = {"\n".join(["#!/bin/bash", *mps.start_lines("1"), *mps.stop_lines("1")])}
    site = replace(
        SITE,
        settings=Settings("any", gpu_numbering="launcher", local_scratch="/bb/$USER"),
        service="/run/service",
    )
    for method in ALL.values():
        service = method.service(site, "lsf", site.service)
        calls = filter(None, [method.workers(site, ["worker"], list(site.nodes)), service and service.call])
        launches = (
            render_launch(method, request_for(layout(n1=2), what), site) for what in (PLAIN, FULL, RANKS)
        )
        guarded = render_launch(method, request_for(layout(n1=2), PLAIN), replace(site, notice_reach="all"))
        for made in (*calls, *launches, guarded):
            scripts.update(text for path, text in made.files.items() if path.endswith(".sh"))
    for index, text in enumerate(scripts):
        (tmp_path / f"{index}.sh").write_text(text)
    argv = ["shellcheck", "--severity=warning", "--format=gcc", *tmp_path.glob("*.sh")]
    done = subprocess.run(argv, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stdout) == (0, "")


@pytest.mark.parametrize(
    ("name", "where", "remedy"),
    [
        ("fork", layout(n1=1, n2=1), "srun or mpirun"),
        ("hydra", layout(n2=1, n1=1), "launch_method srun"),
        ("pals", layout(n1=1, n2=3), "ranks_per_node"),
        ("pals", layout(n1=3, n2=2, n3=1), "ranks_per_node"),
        ("jsrun_flags", Layout((NodeRun(("n1",), SHARED_GPU), *layout(n2=3).runs)), "launch_method jsrun"),
    ],
)
def test_a_refusal_names_the_remedy(name, where, remedy):
    assert remedy in ALL[name].refusal(where, SITE)


@pytest.mark.parametrize("name", sorted(set(ALL) - {"fork"}))
def test_a_task_on_ten_thousand_nodes_fits_the_kernels_limits(name):
    names = tuple(f"frontier{index:05}" for index in range(10_000))
    site = replace(SITE, nodes=dict.fromkeys(names, node()))
    launch = render_launch(ALL[name], request_for(Layout((NodeRun(names, SHARED_GPU),))), site)
    assert max(map(len, launch.command)) < 128 * 1024
    assert len(launch.files["/run/task.0/task.0.rank.sh"]) < 15_000 + sum(len(name) + 1 for name in names)


def test_mps_starts_and_stops_in_a_directory_of_the_jobs_own(tmp_path):
    control = tmp_path / "nvidia-cuda-mps-control"
    control.write_text('#!/bin/bash\n[[ -d $CUDA_MPS_PIPE_DIRECTORY ]] && echo "${1-$(cat)}" >>calls\n')
    control.chmod(0o755)
    job = f"test-{os.getpid()}"
    run_here("\n".join(mps.start_lines(job) + mps.stop_lines(job)), PATH=f"{tmp_path}:{os.environ['PATH']}")
    assert (tmp_path / "calls").read_text() == "-d\nquit\n"
    assert not Path(mps.variables(job)["CUDA_MPS_PIPE_DIRECTORY"]).exists()
