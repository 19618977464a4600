"""What makes short calls quick changes nothing that a call can see."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ensemble.functions import packing
from ensemble.functions.store import Store


def as_in_a_script(source):
    variables = {"__name__": "__main__"}
    exec(source, variables)
    return variables["count"]


@pytest.mark.parametrize(
    "source",
    [
        "calls = 0\ndef count(_):\n global calls; calls += 1; return calls",
        "def count(_):\n globals()['calls'] = calls = globals().get('calls', 0) + 1; return calls",
        "import math\ndef count(_, root=1):\n return math.sqrt(root)",
        "seen = []\ndef count(n):\n seen.append(n); return len(seen)",
        "def count(n, seen=[]):\n seen.append(n); return len(seen)",
        "def count(n, *, seen=[]):\n seen.append(n); return len(seen)",
        "def count(_):\n count.calls += 1; return count.calls\ncount.calls = 0",
        "def make(calls=0):\n def count(_):\n  nonlocal calls; calls += 1; return calls\n return count\ncount = make()",
    ],
)
def test_each_call_gets_the_function_as_it_was_sent(pool, source):
    assert list(pool.map(as_in_a_script(source), range(12))) == [1] * 12


def test_an_imported_modules_variables_last_as_long_as_the_process(pool, tmp_path, monkeypatch):
    (tmp_path / "tally.py").write_text(
        "import os\ncalls = 0\ndef count(_):\n global calls; calls += 1; return os.getpid(), calls"
    )
    monkeypatch.syspath_prepend(tmp_path)
    seen = list(pool.map(__import__("tally").count, range(12)))
    assert len(set(seen)) == 12
    assert max(calls for _, calls in seen) > 1


@given(st.lists(st.integers() | st.binary() | st.text(min_size=200) | st.lists(st.none()), max_size=4))
def test_a_value_is_read_to_its_last_pickle(parts):
    store = Store()
    packed = packing.pack(tuple(parts), store, parts=parts, inline=10**6)
    if not packed.startswith("&"):  # That would be in a file.
        assert packing.unpack(packed, store, mapped=False) == tuple(parts)
