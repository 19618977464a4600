"""Large arguments: stored once, mapped once a node, and never shared between calls."""

import contextlib
import functools
import os
import threading
import tracemalloc
from pathlib import Path

import numpy as np
import psutil
import pytest

from ensemble import Executor
from ensemble.exceptions import InputError
from ensemble.functions import packing
from ensemble.functions.store import Store
from tests.support import journals, product


def stored(session, least=100_000):
    sizes = (file.stat().st_size for file in (session / "functions/objects").iterdir())
    return [size for size in sizes if size >= least]


def memory_of(processes):
    found = {}
    for process in processes:
        with contextlib.suppress(psutil.Error):
            found[process] = process.memory_full_info()
    return found


def test_200_calls_share_one_array_of_440_mb():
    text = """
        import os, time, numpy as np
        from ensemble import Executor

        def fit(data, n):
            return float(data[:, n].sum() if n % 20 else data.sum() / 785)

        def hold(data):
            data.sum()
            while not os.path.exists("seen"):
                time.sleep(0.05)

        def spoil(data):
            data[0] = 7
            return float(data[0, 0])

        data = np.ones((70_000, 785))
        with Executor(cpus=4) as pool:
            assert list(pool.map(fit, [data] * 200, range(200))) == [70_000] * 200
            list(pool.map(hold, [data] * 4))
            assert pool.submit(spoil, data).result() == 7
            assert [each.result() for each in [pool.submit(fit, data, n) for n in range(4)]] == [70_000] * 4
    """
    client = product.start(product.COMMAND[0], product.write(text, "script.py"))
    peak, most_mapping = 0, 0
    while client.poll() is None:
        # Shares change while they are read, and one pass would count the same pages several times.
        processes = {psutil.Process(client.pid), *product.processes()}
        first, second = memory_of(processes), memory_of(processes)
        total = sum(min(first[each].pss, second[each].pss) for each in first.keys() & second.keys())
        mapping = sum(memory.rss > 200e6 for memory in first.values())
        peak, most_mapping = max(peak, total), max(most_mapping, mapping)
        if mapping >= 3:
            Path("seen").touch()
        threading.Event().wait(0.05)
    product.finish(client)
    size = 70_000 * 785 * 8
    print(f"peak: {peak / size:.2f} times the array, in up to {most_mapping} processes")
    assert size < peak < 3 * size and most_mapping >= 3
    session = Path(product.inspect()["directory"])
    assert stored(session) == [size]
    assert journals.text(session).count('"PilotStarted"') == 1
    for file in (session / "functions/objects").iterdir():
        file.unlink()  # pytest keeps its directories.


def test_an_array_outlives_its_call_on_another_thread(pool):
    def hand_over(array, n):
        import builtins

        threads = vars(builtins).setdefault("handed", [])
        may_go, holder = threading.Event(), [array]

        def use():
            may_go.wait()
            if holder.pop().sum() != 100_000:
                os.abort()

        # The thread of the call before this one uses and drops its array only now, after that call's end.
        while threads:
            event, thread = threads.pop()
            event.set()
            thread.join()
        threads.append((may_go, threading.Thread(target=use, daemon=True)))
        threads[0][1].start()
        with open("/proc/self/maps") as maps:
            return os.getpid(), maps.read().count("functions/objects")

    seen = list(pool.map(hand_over, [np.ones(100_000)] * 1002, range(1002)))
    assert len({pid for pid, _ in seen}) <= 2
    assert {mappings for _, mappings in seen} == {1}


@pytest.mark.parametrize("size", [3, 100_000])
def test_no_call_sees_anothers_changes(pool, size):
    def spoil(array, values):
        before = array[0], values[0]
        array[0] = values[0] = 9
        return before

    array, values = np.zeros(size), [0] * size
    shared = pool.share(array), pool.share(values)
    for function, *args in [
        (spoil, array, values),
        (spoil, *shared),
        (functools.partial(spoil, array), values),
    ]:
        assert list(pool.map(function, *([each] * 6 for each in args))) == [(0, 0)] * 6


def test_a_changed_argument_is_sent_as_changed_and_a_shared_one_is_not(pool):
    array = np.zeros(100_003)
    snapshot, submitted = pool.share(array), []
    for n in range(1, 4):
        array[777] = n
        submitted += [pool.submit(np.sum, array), pool.submit(lambda d: d["a"].sum(), {"a": snapshot})]
    assert [each.result() for each in submitted] == [1, 0, 2, 0, 3, 0]

    def refilled():
        for n in range(3):
            array[777] = n
            yield array

    assert list(pool.map(np.sum, refilled())) == [0, 1, 2]
    with pytest.raises(InputError, match="another Executor has shared"):
        Executor().submit(lambda: snapshot)


@pytest.mark.parametrize(
    "value",
    [
        np.arange(10**6).reshape(1000, -1)[:, ::2],
        np.asfortranarray(np.arange(10**6).reshape(1000, -1)),
        list(range(10**5)),
        b"x" * 10**6,
    ],
    ids=["strided", "fortran", "list", "bytes"],
)
def test_any_large_value_is_stored_once(tmp_path, value):
    store = Store(str(tmp_path))
    for n in range(5):
        args = ({"n": n}, value)
        packed = packing.pack(args, store, parts=args)
        first, second = packing.unpack(packed, store, mapped=True)
        assert len(packed) < 1000 and first == {"n": n} and np.array_equal(second, value)
    assert len(os.listdir(tmp_path)) == 1


def test_arguments_keep_their_ties_to_one_another(pool):
    weights = list(range(10_000))
    tied = pool.submit(lambda model, optimizer: model["w"] is optimizer[0], {"w": weights}, [weights])
    assert tied.result()


def test_map_holds_neither_all_inputs_nor_all_results(pool):
    tracemalloc.start()
    try:
        results = pool.map(lambda array: array + 1, (np.full(125_000, n) for n in range(60)))
        assert [int(array[0]) for array in results] == list(range(1, 61))
        assert tracemalloc.get_traced_memory()[1] < 10 * 10**6
    finally:
        tracemalloc.stop()


def test_numpy_stays_optional():
    text = """
        import sys
        from ensemble import Executor
        with Executor() as pool:
            there = pool.submit(lambda data: (len(data), "numpy" in sys.modules), bytearray(10**6)).result()
        print(there, "numpy" in sys.modules)
    """
    assert product.script(text).stdout == "(1000000, False) False\n"
