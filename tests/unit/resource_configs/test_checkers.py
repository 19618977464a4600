"""Values that are checked without pydantic must come out as they would with it."""

import pickle
from decimal import Decimal
from typing import Literal

import pydantic
import pytest

from ensemble.workflow.description import RankGroup
from ensemble.workflow.fields import Verbatim
from resource_configs.checkers import checker
from resource_configs.mistakes import ValidationError, first_mistake

VALUES = [
    *(0, 1, 7, -3, 2**60, 1.0, 1.5, True, False, None, Decimal(2), b"a", Verbatim("a")),
    *("", ".", "a", "0", "007", "1.", ".5", "1.0", "1.2.3", " 4", "1_000", "²", "٣", "9" * 15, "9" * 40),
    *("true", "false", "True", "yes", [], ["1", 2], ("1",), ["x"], {3}, range(2), {}, {"a": "1"}, {1: 1}),
]


@pytest.mark.parametrize(
    "kind", [int, float, bool, str, Literal["a", "b"], int | None, list[int], tuple[int, ...], dict[str, int]]
)
def test_a_value_is_converted_or_refused_as_by_pydantic(kind):
    def outcome(check, value):
        try:
            return repr(check(value))
        except ValueError:
            return "refused"

    theirs = pydantic.TypeAdapter(kind).validate_python
    for value in VALUES:
        assert outcome(checker(kind), value) == outcome(theirs, value), value


def test_the_first_mistake_is_that_of_the_first_field():
    with pytest.raises(ValidationError) as raised:
        RankGroup.model_validate({"environment": {"1": "x"}, "ranks": "0"})
    assert first_mistake(raised.value) == (
        ("ranks",),
        "must be greater than or equal to 1, not '0'.",
        "value",
    )


def test_a_pickled_object_knows_which_fields_were_given():
    group = RankGroup(ranks=1)
    group.cores_per_rank = 2
    again = pickle.loads(pickle.dumps(group))
    assert again == group
    assert again.model_dump(exclude_unset=True) == {"ranks": 1, "cores_per_rank": 2}
