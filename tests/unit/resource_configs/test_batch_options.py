"""Queues, their limits, and the other directives that come from a machine file."""

import textwrap
from pathlib import Path

import pytest

from resource_configs.catalog import load_machine
from resource_configs.directives import project_directives, site_directives
from resource_configs.errors import ConfigError
from resource_configs.queues import choose_queue


@pytest.mark.parametrize(
    ("name", "queue", "nodes", "minutes", "expected"),
    [
        ("ornl.summit", None, 45, 120, ("batch", ("-q batch",))),
        ("ornl.summit", None, 46, 360, ("batch", ("-q batch",))),
        ("ornl.frontier", "debug", 1, 30, ("debug", ("--partition=batch", "--qos=debug"))),
        ("ornl.frontier", "new-one", 99999, 99999, ("new-one", ("--partition=new-one",))),
        ("nersc.perlmutter_gpu", None, 2, 600, ("regular", ("--qos=regular",))),
        ("nersc.perlmutter", "premium", 2, 60, ("premium", ("--qos=premium",))),
        ("anl.polaris", None, 2, 60, ("debug", ("-q debug",))),
        ("anl.polaris", None, 2, 5, ("debug", ("-q debug",))),
        ("anl.polaris", None, 2, 61, ("capacity", ("-q capacity",))),
        ("anl.polaris", None, 10, 60, ("prod", ("-q prod",))),
        ("anl.aurora", None, 100, None, ("debug-scaling", ("-q debug-scaling",))),
        ("llnl.tuolumne", None, 2, 60, ("pbatch", ("--queue=pbatch",))),
        ("tacc.frontera", None, 2, 60, ("small", ("--partition=small",))),
        ("tacc.frontera", None, 3, 60, ("normal", ("--partition=normal",))),
        ("cines.adastra_genoa", None, 2, 60, ("GENOA", ("--constraint=GENOA",))),
        ("brics.isambard_ai", "interactive", 2, 60, ("interactive", ("--reservation=interactive",))),
        ("generic.slurm", None, 2, 60, (None, ())),
        ("local.localhost", "batch", 1, None, (None, ())),
    ],
)
def test_the_queue_is_chosen_and_spelt_as_the_site_does(name, queue, nodes, minutes, expected):
    assert choose_queue(load_machine(name), queue, nodes, minutes) == expected


@pytest.mark.parametrize(
    ("name", "queue", "nodes", "minutes", "words"),
    [
        (
            "ornl.summit",
            None,
            45,
            121,
            "Lower walltime to 120, or ask for 46 nodes, or set queue to batch-hm",
        ),
        ("ornl.summit_prte", "batch", 5000, 60, "at most 4608 nodes, and this one has 5000"),
        ("ornl.frontier", "debug", 1, 180, "a job of 1 node a walltime of 120 minutes"),
        ("anl.polaris", "prod", 4, 60, "at least 10 nodes.*or set queue to debug-scaling"),
        ("anl.aurora", None, 100, 120, "'debug-scaling' of anl.aurora allows"),
        ("anl.aurora", None, 20000, 60, "'prod' of anl.aurora takes jobs of at most"),
        ("anl.aurora", None, 2, 4, "'debug' of anl.aurora takes jobs of at least 5 minutes"),
        ("anl.polaris", "preemptable", 2, 1, "Raise walltime to 5"),
        ("my site/a.yaml", None, 1, 180, "Lower walltime to 120"),
    ],
)
def test_a_refusal_gives_an_override_that_works(name, queue, nodes, minutes, words):
    Path("my site").mkdir()
    Path("my site/a.yaml").write_text("extends: ornl.frontier")
    machine = load_machine(name)
    with pytest.raises(ConfigError, match=words) as refusal:
        choose_queue(machine, queue, nodes, minutes)
    Path("my-machine.yaml").write_text(textwrap.dedent(str(refusal.value).split("\n", 1)[1]))
    overridden = load_machine("my-machine.yaml")
    assert f"'{choose_queue(overridden, queue, nodes, minutes).name}'" in str(refusal.value)
    assert (overridden.node, overridden.launch) == (machine.node, machine.launch)


@pytest.mark.parametrize("text", ["a\nls", "a b", "-x", 'a"'])
def test_a_queue_or_project_that_would_change_the_script_is_refused(text):
    machine = load_machine("generic.slurm")
    with pytest.raises(ConfigError, match="cannot name a queue"):
        choose_queue(machine, text, 1, 1)
    with pytest.raises(ConfigError, match="cannot name a project"):
        project_directives(machine, text)


def test_the_project_is_spelt_as_the_site_does():
    assert project_directives(load_machine("ornl.summit"), "ABC123") == ("-P ABC123",)
    assert project_directives(load_machine("llnl.lassen"), "bank") == ("-G bank",)
    assert project_directives(load_machine("generic.slurm"), None) == ()
    with pytest.raises(ConfigError, match="Set project"):
        project_directives(load_machine("ornl.summit"), None)


@pytest.mark.parametrize(
    ("name", "smt", "expected"),
    [
        ("ornl.summit", 1, ('-alloc_flags "smt1"',)),
        ("ornl.frontier", 2, ("--threads-per-core=2", "--gpus-per-node=8")),
        ("csc.lumi", 2, ("--hint=multithread", "--gpus-per-node=8")),
        ("nersc.perlmutter", None, ("--threads-per-core=2", "--constraint=cpu")),
        ("nersc.perlmutter_gpu", 1, ("--threads-per-core=1", "--gpus-per-node=4", "--constraint=gpu")),
        ("anl.polaris", 1, ("-l place=scatter", "-l filesystems=home:eagle")),
        ("generic.slurm", 2, ()),
    ],
)
def test_the_smt_level_and_the_gpus_reach_the_directives(name, smt, expected):
    assert site_directives(load_machine(name), smt) == expected


def test_all_alloc_flags_become_one_directive():
    Path("own.yaml").write_text("extends: ornl.summit\nbatch: {extra_options: [-alloc_flags NVME, -N]}")
    directives = site_directives(load_machine("own.yaml"), shares_gpus=True, more=['-alloc_flags "gpumps x"'])
    assert directives == ('-alloc_flags "smt4 gpumps NVME x"', "-N")


@pytest.mark.parametrize(
    ("name", "option", "remedy"),
    [
        ("ornl.summit", "-alloc_flags smt1", "set smt to 1"),
        ("ornl.frontier", "--threads-per-core=2", "set smt to 2"),
        ("csc.lumi", "--hint=multithread", "set smt to 2"),
        ("nersc.perlmutter", "--hint nomultithread", "set smt to 1"),
        ("ornl.frontier", "-C nvme -N4", "set nodes"),
        ("ornl.frontier", "--time=600", "set walltime"),
        ("ornl.summit", "-nnodes 4", "set nodes"),
        ("ornl.summit", "-W 2:00", "set walltime"),
        ("anl.aurora", "-l filesystems=home,walltime=9:00:00", "set walltime"),
        ("llnl.tuolumne", "-t 9h", "set walltime"),
        ("ornl.frontier", "#SBATCH -C nvme", "without #SBATCH"),
    ],
)
def test_an_option_that_would_change_the_checked_job_is_refused(name, option, remedy):
    with pytest.raises(ConfigError, match=remedy):
        site_directives(load_machine(name), more=[option])


def test_options_that_only_look_alike_pass():
    more = ("--time-min=5", "--nodelist=a", "--comment='no -t here'", "--threads-per-core=1", "--tmp=1G")
    assert site_directives(load_machine("ornl.frontier"), more=more)[-len(more) :] == more
