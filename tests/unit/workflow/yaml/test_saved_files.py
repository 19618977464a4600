"""Files as people save them give the clean file's result, or a message that names the cause."""

import gzip
from pathlib import Path

import pytest

from ensemble.client.job import target
from ensemble.client.yaml_request import request_from_yaml
from ensemble.exceptions import Refused
from ensemble.workflow.yaml import reader
from tests.support import product
from tests.support.yaml_reading import arguments, assert_refused, read, tasks

STUDY = "tasks: [{command: x, sweep: {file: cases.csv}, arguments: ['{{case}}', '{{time_step}}']}]"
CLEAN = "case,time_step\ncafé,1.10\n007,1e-3\n"
ROWS = [["café", "1.10"], ["007", "1e-3"]]


def rows(content, study=STUDY):
    Path("cases.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return [arguments(task) for task in tasks(study)]


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.rstrip(),
        *(CLEAN.encode(encoding) for encoding in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be")),
        *(CLEAN.replace("\n", end) for end in ("\r\n", "\r", "\n\n", "\n,\n", ",\n", "\n  \n")),
        *(CLEAN.replace(",", separator) for separator in (";", "\t", "|", " , ")),
        "Cases, as of May\n\n" + CLEAN,
        'The "case" list,\n,\n' + CLEAN,
        "sep=;\n" + CLEAN.replace(",", ";"),
        f"```csv\n{CLEAN}```\n",
        CLEAN.replace("case,time_step", " CASE ,Time Step"),
        'note,time_step,case\n"a, ""b""\nc","1.10",café\n5" disk, 1e-3, "007" \n',
    ],
)
def test_the_same_table(content):
    assert rows(content) == ROWS


def test_quotes_keep_what_is_in_them():
    content = 'case;time_step\n" a;""b""\n";"1,5"\nx;\n"Total";\n'
    assert rows(content) == [[' a;"b"\n', "1,5"], ["x", ""], ["Total", ""]]


def test_one_column_under_a_title():
    assert rows("My runs\nCase\na, b\nc\n", STUDY.replace(", '{{time_step}}'", "")) == [["a, b"], ["c"]]


def test_columns_may_differ_only_in_letter_case():
    assert rows(
        "t,T\n1,2\n", "tasks: [{command: x, sweep: {file: cases.csv}, arguments: ['{{T}}', '{{t}}']}]"
    ) == [["2", "1"]]


def test_a_word_among_numbers_is_a_case():
    assert rows("case,time_step\na,auto\nb,1\n") == [["a", "auto"], ["b", "1"]]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (CLEAN.encode("cp1252"), ["cases.csv:2:", "Windows-1252", "Save it as UTF-8"]),
        (b"\xef\xbb\xbfa\nb\n\xe9", ["cases.csv:3:", "not UTF-8 or UTF-16"]),
        (CLEAN.encode("utf-16")[:-1], ["cases.csv:3:", "not UTF-8 or UTF-16"]),
        *(
            (CLEAN.encode(name), ["cases.csv:", name, "as UTF-8"])
            for name in ("UTF-32", "UTF-32-LE", "UTF-32-BE")
        ),
        (b"PK\x03\x04\x14\0\0\0", ["cases.csv:1:", "not a text file", "workbook as CSV"]),
        (gzip.compress(CLEAN.encode(), mtime=0), ["cases.csv:1:", "unpack it"]),
        ("", ["empty"]),
        ("case,time_step\n", ["cases.csv:1:", "no rows"]),
        (CLEAN + "x\n", ["cases.csv:4:", "1 cell"]),
        (CLEAN + "x,1,5\n", ["cases.csv:4:", "3 cell", "quotes"]),
        (CLEAN + '"x,1\ny,2\n', ["cases.csv:4:", "do not pair up"]),
        (CLEAN + CLEAN, ["cases.csv:4:", "repeats the header"]),
        (CLEAN + "Total,1.101\n", ["cases.csv:4:", "totals"]),
        (CLEAN.replace("\n", "\n,fs\n", 1), ["cases.csv:2:", "units"]),
        ("case;time_step\na;1,5\n", ["cases.csv:2:", "decimal comma"]),
        ("case,time_step,case\na,1,b\n", ["cases.csv:1:", "columns 1 and 3"]),
        ("case,timestep\na,1\n", ["run.yaml:1:", "Did you mean 'timestep'?"]),
    ],
)
def test_a_table_that_cannot_be_trusted(content, words):
    with pytest.raises(Refused) as caught:
        rows(content)
    assert [word for word in words if word not in str(caught.value)] == [], caught.value


def test_a_bad_value_names_its_row():
    Path("cases.csv").write_text("n\n1\n\nmany\n")
    assert_refused(
        "tasks: [{command: x, sweep: {file: cases.csv}, ranks: '{{n}}'}]", "cases.csv:4", "whole number"
    )


def test_a_table_is_found_beside_the_yaml_file_and_crossed_with_other_names():
    Path("study").mkdir()
    Path("study/a.csv").write_text("n\n1\n2\n")
    task = "{command: x, name: '{{n}}{{s}}', sweep: {file: '{{table}}.csv', s: [x, y]}}"
    Path("study/run.yaml").write_text(f"variables: {{table: a}}\ntasks: [{task}]")
    [pipeline] = reader.read(Path("study/run.yaml")).workflow.pipelines
    assert [task.name for task in pipeline.stages[0].tasks] == ["1x", "1y", "2x", "2y"]


def test_a_missing_table_is_named():
    Path("case.csv").touch()
    assert_refused(STUDY, "run.yaml:1:", "no file cases.csv", "Did you mean 'case.csv'?")


YAML = "tasks:\n  - name: café\n    command: |\n      a\n      b\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_the_same_yaml(encoding, end):
    Path("run.yaml").write_bytes(YAML.replace("\n", end).encode(encoding))
    [task] = reader.read(Path("run.yaml")).workflow.pipelines[0].stages[0].tasks
    assert (task.name, task.recipe.programs[0].executable) == ("café", "a\nb\n")


def test_rich_text_is_named():
    saved = "{\\rtf1\\ansi\\cocoartf2709\n{\\fonttbl\\f0\\fswiss Helvetica;}\n\\f0\\fs24 tasks:\\\n  - command: x}"
    assert_refused(saved, "run.yaml:", "rich text")


def test_rows_that_seem_commented_out_run_with_one_warning():
    assert rows('case,time_step\n#a,1\nb,#2\n"#c",3\n  # d,4\n') == [
        ["#a", "1"],
        ["b", "#2"],
        ["#c", "3"],
        ["# d", "4"],
    ]
    twice = STUDY.replace("}]", "}, {command: y, sweep: {file: cases.csv}}]")
    (warning,) = target.resolve(request_from_yaml(Path(product.write(twice)))).warnings
    assert "cases.csv:2: lines 2, 5 begin with #" in warning and "quotes" in warning


@pytest.mark.parametrize("above", ["# ", "# From May.\n", "#case,time_step\n"])
def test_a_comment_in_or_above_the_header_is_no_case(above):
    assert rows(above + CLEAN) == ROWS
    assert read(STUDY).warnings == []


def test_a_remark_among_the_rows_is_called_a_comment():
    Path("cases.csv").write_text(CLEAN + "# the hot ones\nx,1\n")
    assert_refused(STUDY, "cases.csv:4:", "comment")
