"""The shipped machines, and files that extend them or describe others."""

import re
from pathlib import Path

import pytest

from resource_configs.catalog import load_machine, machine_names
from resource_configs.errors import ConfigError
from resource_configs.scratch import expand_scratch

DOCS = Path(__file__).parents[3] / "docs"


def own(text, name="own.yaml"):
    Path(name).write_text(text)
    return load_machine(name)


@pytest.mark.parametrize(
    ("name", "cpus", "gpus", "system", "method"),
    [
        ("ornl.summit", 168, 6, "lsf", "jsrun"),
        ("llnl.lassen", 160, 4, "lsf", "jsrun"),
        ("ornl.frontier", 56, 8, "slurm", "srun"),
        ("csc.lumi", 56, 8, "slurm", "srun"),
        ("nersc.perlmutter", 256, 0, "slurm", "srun"),
        ("nersc.perlmutter_gpu", 128, 4, "slurm", "srun"),
        ("anl.polaris", 64, 4, "pbs", "pals"),
        ("anl.aurora", 204, 12, "pbs", "pals"),
        ("llnl.tuolumne", 168, 4, "flux", "flux"),
        ("cscs.alps", 288, 4, "slurm", "srun"),
        ("cines.adastra", 128, 8, "slurm", "srun"),
        ("cines.adastra_mi300", 192, 4, "slurm", "srun"),
        ("cines.adastra_genoa", 384, 0, "slurm", "srun"),
        ("ncsa.delta", 64, 4, "slurm", "srun"),
        ("ncsa.deltaai", 288, 4, "slurm", "srun"),
        ("brics.isambard_ai", 288, 4, "slurm", "srun"),
        ("ncar.derecho", 128, 0, "pbs", "pals"),
        ("ncar.derecho_gpu", 64, 4, "pbs", "pals"),
        ("pawsey.setonix_gpu", 64, 8, "slurm", "srun"),
        ("jsc.juwels_booster", 48, 4, "slurm", "srun"),
        ("jsc.jupiter", 288, 4, "slurm", "srun"),
        ("tacc.frontera", 56, 0, "slurm", "ibrun"),
        ("tacc.stampede3", 48, 0, "slurm", "ibrun"),
        ("tacc.vista", 72, 1, "slurm", "ibrun"),
    ],
)
def test_a_node_has_what_the_site_says(name, cpus, gpus, system, method):
    machine = load_machine(name)
    topology = machine.topology()
    assert (len(topology.usable_cpus), len(topology.gpus)) == (cpus, gpus)
    assert (machine.name, machine.batch.system, machine.launch.method) == (name, system, method)


def test_a_lower_smt_level_keeps_the_cpu_ids():
    summit = load_machine("ornl.summit")
    assert summit.topology(2).usable_cpus[40:44] == (80, 81, 88, 89)
    assert len(summit.topology(1).usable_cpus) == 42


def test_tiles_are_numbered_card_by_card():
    aurora = load_machine("anl.aurora")
    assert [(gpu.id, gpu.device) for gpu in aurora.topology(gpu_unit="tile").gpus[5:7]] == [(5, 2), (6, 3)]
    assert [gpu.id for gpu in aurora.topology(gpu_unit="gpu").gpus] == list(range(6))


@pytest.mark.parametrize(
    ("name", "smt", "gpu_unit", "message"),
    [
        ("ornl.summit", 3, None, "no SMT level 3. Set smt to 1, 2 or 4"),
        ("cscs.alps", 2, None, "no SMT level 2. Set smt to 1."),
        ("ornl.frontier", None, "tile", "no GPU tiles. Remove gpu_unit"),
        ("anl.aurora", None, "card", "Set it to tile or gpu"),
        ("generic.slurm", None, None, "does not describe its nodes"),
    ],
)
def test_what_the_machine_lacks_is_refused(name, smt, gpu_unit, message):
    with pytest.raises(ConfigError, match=message):
        load_machine(name).topology(smt, gpu_unit)


@pytest.mark.parametrize(
    ("label", "name", "method", "max_concurrent"),
    [
        ("ornl.summit_prte", "ornl.summit", "prun", 1000),
        ("ornl.summit_jsrun", "ornl.summit", "jsrun", 1000),
        ("ornl.frontier_flux", "ornl.frontier", "flux", 0),
        ("anl.polaris_interactive", "anl.polaris", "pals", 0),
        ("nersc.perlmutter_gpu_flux", "nersc.perlmutter_gpu", "flux", 0),
    ],
)
def test_a_variant_label_selects_machine_and_launch_method(label, name, method, max_concurrent):
    for machine in (load_machine(label), own(f"extends: {label}\nname: {name}")):
        assert (machine.name, machine.launch.method) == (name, method)
        assert machine.launch.max_concurrent == max_concurrent


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("ornl.fronteir", "Did you mean 'ornl.frontier'"),
        ("summit", "Did you mean 'ornl.summit'"),
        ("ornl.frontier_jsrun", "ornl.frontier has no jsrun"),
        ("missing.yaml", "missing.yaml: cannot read it"),
        ("a\0/b.yaml", "there is no machine"),
    ],
)
def test_an_unknown_machine_is_refused(name, message):
    with pytest.raises(ConfigError, match=message):
        load_machine(name)


def test_extends_changes_one_value_and_keeps_the_rest():
    frontier, machine = load_machine("ornl.frontier"), own("extends: ornl.frontier\nlaunch: {max_steps: 9}")
    assert (machine.name, machine.launch.max_steps, machine.launch.max_concurrent) == ("own", 9, 100)
    assert (machine.node, machine.batch) == (frontier.node, frontier.batch)


def test_a_value_of_ones_own_is_no_longer_unconfirmed():
    machine = own("extends: csc.lumi\nscratch: /flash\nlaunch: {max_steps: 9}\nbatch: {queues: {own: {}}}")
    assert list(machine.unconfirmed) == ["batch.queues", "launch.max_concurrent"]


def test_slurm_is_asked_about_a_default_queue_that_the_file_does_not_describe():
    assert own("extends: ncsa.delta\nbatch: {queue: cpu}").for_queue(None).node is None
    assert own("extends: ncsa.delta\nbatch: {queue: own, queues: {own: {}}}").for_queue(None).node
    assert load_machine("ornl.frontier").for_queue("new").node


def test_an_empty_section_keeps_what_is_inherited():
    machine = own("extends: ornl.frontier\ngpus:\n  # mps: daemon\nscratch:")
    assert (machine.gpus.variable, machine.scratch) == ("ROCR_VISIBLE_DEVICES", None)


@pytest.mark.parametrize("ids", ["0 1 8", "0 - 1, 8", "[0-1, 8]", "[8, 1, 0]"])
def test_lists_of_cores_may_be_typed_in_several_ways(ids):
    assert own(f"extends: ornl.frontier\nnode:\n  reserved_cores: {ids}").node.reserved_cores == (0, 1, 8)


def test_another_launch_method_inherits_nothing_of_the_old_one():
    launch = own("extends: nersc.perlmutter\nlaunch: {method: flux, options: -v}").launch
    assert (launch.max_per_node, launch.worker_options, launch.options) == (0, [], ["-v"])


def test_extends_finds_a_file_beside_the_extending_one():
    Path("site").mkdir()
    own("extends: ornl.summit\nsmt: 2", "site/base.yaml")
    assert own("extends: base.yaml", "site/mine.yaml").smt == 2


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("node:\n  reserved_cores: 64", r":3: node.reserved_cores: it names 64, but the node has cores 0-63"),
        ("node:\n  reserved_cores: 0-63", r":3: node.reserved_cores: it names every core"),
        ("node:\n  reserved_cores: 0-7", r":2: node.gpu_cores\[4\]: GPU 4 is near no usable core"),
        ("node:\n  gpu_cores:\n  - 0-7\n  - 64-71", r":5: node.gpu_cores\[1\]: GPU 1 is near 64-71"),
        ("node:\n  numa_per_socket: 3", r":3: node.numa_per_socket: it must divide"),
        ("node:\n  gpu_cores: []\n  tiles_per_gpu: 2", r":4: node.tiles_per_gpu: the node has no GPUs"),
        ("smt: 4", r":2: smt: 4 is more than node.threads_per_core, 2"),
        ("smt_levels: [1, 4]", r":2: smt_levels: 4 is more than"),
        ("smt: 1\nsmt_levels: 2", r":2: smt: it is not one of smt_levels; choose 2"),
        ("launch:\n  method: jsrun", r":3: launch.method: jsrun works only in lsf jobs"),
        ("launch:\n  method: srn", r":3: launch.method: 'srn' is not a choice. Did you mean 'srun'"),
        ("gpus:\n  mps: gpumps", r":3: gpus.mps: gpumps is a flag of lsf"),
        ("smt:\u00a02\nname: x", r":2: this line has a no-break space"),
        ("launch:\n\u00a0\u00a0mpi: pmix", r":3: this line has a no-break space"),
        ("```", r":2: .*Remove the ``` lines"),
        ("batch:\n  queues: {batch: {min_nodes: 9999}}", r":3: batch.queues.batch.max_nodes: it is less"),
        ("batch:\n  queues: {x: {max_minutes: {5: 60}}}", r":3: .*max_minutes: it has no limit for 1 nodes"),
        ("batch:\n  queues: {x: {max_minutes: '2:00'}}", r":3: .*max_minutes: expected minutes"),
        ("batch:\n  automatic_queues: [bacth]", r":3: .*is not under batch.queues.*Did you mean 'batch'"),
        ("batch:\n  extra_options: ['#SBATCH -C nvme']", r":3: .*without #SBATCH"),
        ('batch:\n  extra_options: ["-C nvme\\nls"]', r":3: .*has a line break"),
        ("batch:\n  queue_option: --qos=debug", r":3: .*put \{queue\} there"),
        ("scratch: /scratch/{usr}", r":2: scratch: there is no placeholder \{usr\}. Did you mean 'user'"),
        ("batch:\n  queues: {debug: {min_minutes: 121}}", r":3: .*min_minutes: it is more than max_minutes"),
        (
            "unconfirmed:\n  node.memory: a guess",
            r":3: unconfirmed.node.memory: .*Did you mean 'node.memory_mb'",
        ),
        ("bacth: {}", r":2: bacth: unknown key. Did you mean 'batch'"),
    ],
)
def test_a_file_that_contradicts_itself_is_refused_with_the_place(text, message):
    with pytest.raises(ConfigError, match="^own.yaml" + message):
        own(f"extends: ornl.frontier\n{text}\n")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("extends: own.yaml", "leads back to this file"),
        ("extends: gone.yaml", "there is no file gone.yaml"),
        ("extends: [a, b]", "expected one machine's name"),
        ("batch: {queue: debug}", "name a machine after `extends:`"),
        ("extends: generic.slurm\nbatch: {system: pbs}", "node: pbs does not say what its nodes are like"),
        ("extends: ncar.derecho\nbatch: {other_queues: ask}", "other_queues: pbs does not say"),
        ("", "a machine file holds `key: value` pairs"),
    ],
)
def test_a_file_that_extends_nothing_usable_is_refused(text, message):
    with pytest.raises(ConfigError, match=f"^own.yaml:[12]: .*{message}"):
        own(text)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(encoding):
    Path("own.yaml").write_bytes("extends: ornl.summit\r\nsmt: 2\r\n".encode(encoding))
    assert load_machine("own.yaml").smt == 2


@pytest.mark.parametrize(
    ("name", "variables", "project", "expected"),
    [
        ("ornl.frontier", {"MEMBERWORK": "/orion/me"}, "ABC123", "/orion/me/abc123"),
        ("ornl.frontier", {}, "ABC123", None),
        ("csc.lumi", {"USER": "me"}, "project_1", "/scratch/project_1/me"),
        ("csc.lumi", {"USER": "me"}, None, None),
        ("nersc.perlmutter", {"SCRATCH": "/s/{user}"}, None, "/s/{user}"),
        ("nersc.perlmutter", {"SCRATCH": ""}, None, None),
        ("local.localhost", {}, None, None),
    ],
)
def test_scratch_is_expanded_whole_or_not_at_all(name, variables, project, expected):
    assert expand_scratch(load_machine(name), variables, project) == expected


def test_scratch_may_use_braces_and_the_home_directory():
    machine = own("extends: generic.slurm\nscratch: ~/${SITE}_runs")
    assert expand_scratch(machine, {"HOME": "/home/me", "SITE": "x"}) == "/home/me/x_runs"


def test_the_machine_files_in_the_docs_load():
    blocks = re.findall(r"```yaml\n# (\S+\.yaml)\n(.*?)```", (DOCS / "adding-a-machine.md").read_text(), re.S)
    assert len(blocks) >= 3
    for name, text in blocks:
        assert own(text, name).name == Path(name).stem


def test_the_docs_list_every_machine():
    page = (DOCS / "machines.md").read_text()
    assert [name for name in machine_names() if f"`{name}`" not in page] == []
