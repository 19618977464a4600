"""Checks what is stored of a task's sweep values and its `metadata`."""

import json
from datetime import date
from pathlib import Path

import pytest

from ensemble import Task
from ensemble.model.numbers import number_or_text
from ensemble.workflow.metadata import MAX_CHARACTERS
from ensemble.workflow.objects import Compiler
from tests.support import yaml_reading


def test_a_task_has_its_pipelines_values_and_its_own_but_no_variables():
    Path("cases.csv").write_text("Time step,Material,Density (g/cm3)\n0.5,iron,7.87\n")
    (pipeline,) = yaml_reading.read(
        """
        variables: {program: md}
        pipelines:
          - sweep: {file: cases.csv}
            tasks:
              - command: "./{{program}} {{material}} {{time_step}}"
                sweep: {seed: [007], zip: {a: [1], b: [x]}}
                metadata: {seed: "{{seed}}", steps: 10, tags: [a, 1.5]}
              - command: "true"
        """
    ).workflow.pipelines
    swept, plain = pipeline.stages[0].tasks
    assert pipeline.values == plain.values == (("time_step", "0.5"), ("material", "iron"))
    assert pipeline.other_columns == (("Density (g/cm3)", "7.87"),)
    assert swept.values == (*pipeline.values, ("seed", "007"), ("a", "1"), ("b", "x"))
    assert json.loads(swept.metadata) == {"seed": "007", "steps": 10, "tags": ["a", 1.5]}


def test_metadata_that_cannot_be_stored_is_left_out():
    ring = []
    ring.append(ring)
    unfit = {
        "model": object(),
        "ring": ring,
        "long": "x" * MAX_CHARACTERS,
        "many": [0] * 10**6,
        "odd": "\udc80",
    }
    fit = {
        "n": 3,
        "text": "3",
        5: (1.5, None),
        "nan": float("nan"),
        "file": Path("/a"),
        "day": date(2020, 1, 2),
    }
    spec = Compiler().task(Task(executable="true", metadata=unfit | {(1, 2): 0} | fit), "task")
    assert json.loads(spec.metadata) == {
        "n": 3, "text": "3", "5": [1.5, None], "nan": None, "file": "/a", "day": "2020-01-02"
    }  # fmt: skip


@pytest.mark.parametrize(
    "text", ["007", "-01.5", "1_000", "nan", "inf", "1e999", "0x1f", "", "1" * 19, "٣", "1\n"]
)
def test_text_that_only_looks_like_a_number_stays_text(text):
    assert number_or_text(text) == text


def test_plain_numbers_are_numbers():
    found = [number_or_text(text) for text in ("0", "-3", "+4", "0.50", "1e-3", ".5", "2.")]
    assert list(map(repr, found)) == ["0", "-3", "4", "0.5", "0.001", "0.5", "2.0"]
