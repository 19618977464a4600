"""Text that Linux or this host's memory cannot take is refused before the queue, and all less than that runs."""

import json
from pathlib import Path

import pytest

from ensemble.client.job import target
from ensemble.client.job.command_size import LONGEST_WORD
from ensemble.client.yaml_request import request_from_yaml
from ensemble.exceptions import Refused
from tests.support import product

LONG = "x" * LONGEST_WORD


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"command": "echo", "arguments": [LONG]}, "an argument of `echo`"),
        ({"command": "ls", "arguments": [*"abcdefghij", "a 'b' " * LONGEST_WORD]}, "an argument of `ls`"),
        ({"command": "ls", "arguments": ["é" * (LONGEST_WORD // 2)]}, "an argument of `ls`"),
        ({"command": "cd /; ls '{{long}}' | wc"}, "an argument of `ls`"),
        ({"command": "true", "post_exec": ["gzip {{long}}"]}, "an argument of `gzip`"),
        ({"command": "ls", "environment": {"DECK": "{{long}}"}}, "environment: DECK"),
        (
            {"rank_groups": [{"ranks": 1, "command": "ls", "environment": {"DECK": LONG}}]},
            "environment: DECK",
        ),
        ({"command": "ls", "arguments": ["{{most}}"] * 63}, "variables of `ls` come to 6,300,0"),
    ],
)
def test_what_linux_would_not_start(fields, words):
    file = Path(
        product.write(json.dumps({"variables": {"long": LONG, "most": "x" * 100_000}, "tasks": [fields]}))
    )
    with pytest.raises(Refused, match=rf"run.yaml:\d+: .*{words}.*in a file"):
        target.resolve(request_from_yaml(file))


def test_what_is_long_and_still_runs():
    tasks = [
        {"command": "/bin/echo", "arguments": [LONG[1:]]},
        {"command": "printf '%s\\n' {{long}}"},
        {"command": "cat <<END\n{{long}}\nEND"},
        {"command": "echo {{long}} | cat"},
    ]
    product.run({"variables": {"long": LONG}, "tasks": tasks})
    lengths = [len(product.output(task).strip()) for task in product.inspect()["tasks"]]
    assert lengths == [LONGEST_WORD - 1, *[LONGEST_WORD] * 3]


def test_a_value_that_is_repeated_beyond_the_memory():
    task = {"sweep": {"i": {"from": 1, "to": 5000}}, "command": "echo {{i}} {{deck}}", "priority": "{{i}}"}
    file = product.write({"variables": {"deck": "x" * 10**6}, "tasks": [task]})
    done = product.finish(
        product.start("bash", "-c", 'ulimit -v 2000000; exec "$@"', "-", *product.COMMAND, "run", file), 2
    )
    assert "run.yaml:4: " in done.stderr and "5,000 MB" in done.stderr and not Path("sessions").exists()
