"""`{{here}}`, sweeps over a glob, the parts of a path, `workdir` and sizes."""

import os
from pathlib import Path

import jsonschema
import pytest

from ensemble import Task
from ensemble.client import files
from ensemble.exceptions import Refused
from ensemble.workflow.yaml import reader, schema
from tests.support.yaml_reading import arguments, assert_refused, names, read, tasks


def touch(*paths):
    for path in map(Path, paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()


def globbed(pattern, name="{{f.name}}"):
    return {
        "tasks": [{"command": "x", "name": name, "arguments": ["{{f}}"], "sweep": {"f": {"glob": pattern}}}]
    }


def test_here_is_the_same_from_whichever_directory_the_file_is_named(monkeypatch):
    touch("a b/elsewhere/x")
    Path("a b/f.yaml").write_text(
        "variables: {data: '{{here}}/d'}\ntasks: [{command: x, arguments: ['{{here}}', '{{data}}'], workdir: w}]"
    )
    here = os.path.abspath("a b")
    for directory, name in ((".", "a b/f.yaml"), ("a b", "f.yaml"), ("elsewhere", "../f.yaml")):
        monkeypatch.chdir(directory)
        (task,) = reader.read(Path(name)).workflow.pipelines[0].stages[0].tasks
        assert (*arguments(task), task.workdir, task.values) == (here, f"{here}/d", f"{here}/w", ())


@pytest.mark.parametrize(
    "document",
    [
        "variables: {here: mine}\ntasks: [{command: x, name: '{{here}}'}]",
        "tasks: [{command: x, name: '{{here}}', sweep: {here: [mine]}}]",
        "tasks: [{command: x, name: '{{here}}', sweep: {file: t.csv}}]",
        "sweep: {here: [mine]}\ntasks: [{command: x, name: '{{here}}'}]",
    ],
)
def test_a_users_own_here_wins(document):
    Path("t.csv").write_text("here,there\nmine,1\n")
    assert names(document) == ["mine"]


@pytest.mark.parametrize(
    ("pattern", "name", "expected"),
    [
        ("s/*.cif", "{{f.name}}", ["10.cif", "2.cif", "a b.x.cif"]),
        ("./s/../s/[a-z]*", "{{ f.stem }}", ["a b.x"]),
        ("**/POSCAR", "{{f.parent.name}}", ["one", "two"]),
        ("c/*/", "{{f.name}}", ["deep", "one"]),
        ("{{here}}/s/?.cif", "{{f.stem}}", ["2"]),
    ],
)
def test_a_glob_gives_sorted_absolute_paths(pattern, name, expected, monkeypatch):
    Path("odd [1]*").mkdir()
    monkeypatch.chdir("odd [1]*")
    touch("s/2.cif", "s/10.cif", "s/a b.x.cif", "s/.hidden.cif", "c/one/POSCAR", "c/deep/two/POSCAR")
    found = tasks(globbed(pattern, name))
    assert sorted(task.name for task in found) == expected
    paths = [arguments(task)[0] for task in found]
    assert paths == sorted(map(os.path.abspath, paths)) and all(map(os.path.exists, paths))


def test_only_a_glob_that_names_the_sessions_finds_files_in_them():
    touch("cases/a.cif", "sessions/old/b.cif")
    assert names(globbed("**/*.cif")) == ["a.cif"]
    assert names(globbed("*/")) == ["cases"]
    assert names(globbed("sessions/*/*.cif")) == ["b.cif"]


def test_the_schema_takes_all_of_this():
    task = {"workdir": "{{here}}/w", "mem_per_process": "4G", "templates": ["a > b"], "depends_on_files": "a"}
    jsonschema.validate(globbed("*.cif") | {"defaults": task}, schema.json_schema())
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(globbed(["a", "b"]), schema.json_schema())


def test_a_glob_may_depend_on_the_pipelines_sweep_and_be_zipped():
    touch("a/1.in", "a/2.in", "b/3.in", "b/4.in")
    assert names("""
        sweep: {d: [a, b]}
        tasks: [{command: x, name: "{{f.stem}}{{n}}", sweep: {zip: {f: {glob: "{{d}}/*.in"}, n: [x, y]}}}]
    """) == ["1x", "2y", "3x", "4y"]


@pytest.mark.parametrize(
    ("document", "words"),
    [
        (globbed("structure/*.cif"), ["run.yaml:8", "matches nothing", "nearest name is 'structures'"]),
        (globbed("structures/*.CIF"), ["nearest name is 'structures/NaCl.cif'"]),
        (globbed("/no such place/*/x"), ["nearest name is '/"]),
        (globbed("empty/*"), ["There is nothing in", "/empty"]),
        (globbed("*.{cif,xyz}"), ["braces"]),
        (globbed(["a", "b"]), ["expected one value"]),
        (globbed("structures/*", "{{f}}"), ["has a '/'", "write {{f.stem}}"]),
        (globbed("structures/*", "{{f.stme}}"), ["Did you mean 'stem'?"]),
        ("tasks: [{command: x, sweep: {f: {glob: '*', step: 2}}}]", ["step", "beside `glob`"]),
        ("tasks: [{command: x, workdir: $SCRATCH/x}]", ["workdir", "$SCRATCH is not expanded"]),
        ("tasks: [{command: x, mem_per_process: 4 gigs}]", ["mem_per_process", "such as 4G"]),
        ("tasks: [{command: x, mem_per_process: 9999999999T}]", ["mem_per_process", "less than"]),
        ("tasks: [{command: x, lfs_per_process: -4G}]", ["lfs_per_process", "such as 4G"]),
    ],
)
def test_what_is_refused(document, words):
    touch("structures/NaCl.cif", "structures/README")
    Path("empty").mkdir()
    assert_refused(document, *words)


def test_a_padded_stem_is_no_octal_number():
    touch("010.in")
    task = {"command": "n={{f.stem}}; echo $((n + 1))", "sweep": {"f": {"glob": "*.in"}}}
    assert_refused({"tasks": [task]}, "{{f.stem}} is 010", "octal")


def test_a_workdir_that_a_file_is_in_the_way_of_is_refused():
    touch("cases")
    with pytest.raises(Refused, match=r"run\.yaml:1: .*workdir: .*/cases is a file"):
        files.check(read("tasks: [{command: x, workdir: cases/a}]").workflow, Path.cwd())
    assert files.check(read("tasks: [{command: x, workdir: new/a}]").workflow, Path.cwd()) == []


@pytest.mark.parametrize(
    ("written", "megabytes"),
    [("4G", 4096), ("1.5 GiB", 1536), ("500mb", 500), ("1T", 2**20), ("1K", 1), ("500", 500), (500, 500)],
)
def test_sizes(written, megabytes):
    fields = {"command": "x", "mem_per_process": written, "lfs_per_process": written}
    for task in tasks({"tasks": [fields, fields | {"rank_groups": [{"mem_per_process": written}]}]}):
        assert task.shape.groups[0].memory_mb == task.shape.groups[0].scratch_mb == megabytes
    assert Task(**fields).mem_per_process == megabytes
