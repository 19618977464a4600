from hypothesis import given

from ensemble.batch.hostlist import expand
from tests.support.host_lists import host_lists


@given(host_lists())
def test_a_list_expands_to_the_hosts_that_it_was_made_from(case):
    text, hosts = case
    assert expand(text) == hosts
