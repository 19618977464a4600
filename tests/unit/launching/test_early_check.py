"""A missing launcher is refused before the queue only where this host shows what the pilot will see."""

import pytest

from ensemble.exceptions import Refused
from ensemble.launching.choice import EarlyCheck
from ensemble.model.shape import RankShape, Shape
from launch_methods.base import Settings

MISSING = Settings("mpirun", command="no-such-mpirun")
ALONE, LAUNCHED = Shape((RankShape(),)), Shape((RankShape(2),))


def test_a_missing_launcher_is_refused_for_the_tasks_that_need_it():
    check = EarlyCheck(MISSING, local=True, is_submitted=False, has_setup=False)
    assert (check.method([ALONE], on_the_machine=True).name, check.problem(ALONE)) == ("fork", None)
    assert "'no-such-mpirun', and it is not on PATH" in check.problem(LAUNCHED)
    with pytest.raises(Refused, match="not on PATH"):
        check.method([LAUNCHED], on_the_machine=True)


@pytest.mark.parametrize(("is_submitted", "has_setup"), [(True, False), (False, True)])
def test_it_is_not_where_only_the_job_may_have_it(is_submitted, has_setup):
    check = EarlyCheck(MISSING, not is_submitted, is_submitted, has_setup)
    assert (check.method([LAUNCHED], on_the_machine=True).name, check.problem(LAUNCHED)) == ("mpirun", None)
