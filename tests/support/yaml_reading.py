"""Reads a YAML ensemble in this process, for the tests that need no run."""

from pathlib import Path

import pytest

from ensemble.exceptions import Refused
from ensemble.workflow.yaml import reader
from tests.support import product

HOSTILE = "a b; touch x $(id) 'q' \"r\" *"


def read(document):
    return reader.read(Path(product.write(document)))


def tasks(document):
    return [
        task
        for pipeline in read(document).workflow.pipelines
        for stage in pipeline.stages
        for task in stage.tasks
    ]


def names(document):
    return [task.name for task in tasks(document)]


def text(word):
    return word if isinstance(word, str) else "".join(part.text for part in word)


def arguments(task):
    return [text(word) for word in task.recipe.programs[0].arguments]


def refusal(document):
    with pytest.raises(Refused) as caught:
        read(document)
    return str(caught.value)


def assert_refused(document, *words):
    message = refusal(document)
    assert [word for word in words if word not in message] == [], message
