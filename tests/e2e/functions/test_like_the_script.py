"""A call finds the script's functions, classes and log settings, as it would in a forked process."""

import time
from pathlib import Path

from ensemble import Executor
from tests.support import product


def test_pools_and_pickles_inside_a_call():
    text = """
        import concurrent.futures, dataclasses, functools, multiprocessing, pickle
        from ensemble import Executor

        print("the script runs")

        @dataclasses.dataclass
        class Point:
            x: int

        def doubled(function):
            return functools.wraps(function)(lambda x: 2 * function(x))

        @doubled
        def shifted(x):
            return x + offset

        def set_offset(value):
            global offset
            offset = value

        def main(x):
            return Point(shifted(x))

        def square(x):
            return x * x

        def nested(method, value):
            with multiprocessing.get_context(method).Pool(1, set_offset, (value,)) as inner:
                return inner.map(main, [1, 2]), inner.map(shifted, [0])

        def given(function, method):
            with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context(method)) as inner:
                return inner.submit(function, 3).result()

        with Executor(cpus=1) as pool:
            for method in ("fork", "spawn", "forkserver"):
                assert pool.submit(nested, method, 10).result() == ([Point(22), Point(24)], [20])
            assert pool.submit(given, square, "forkserver").result() == 9
            def square(x):
                return -x * x
            assert pool.submit(given, square, "forkserver").result() == -9
            assert pool.options(ranks=1).submit(given, functools.partial(square), "fork").result() == [-9]
            assert pickle.loads(pool.submit(pickle.dumps, [Point(1)]).result()) == [Point(1)]
    """
    assert product.script(text).stdout == "the script runs\n"
    assert len(list(Path("sessions").iterdir())) == 1


def test_a_call_logs_as_the_script_does():
    text = """
        import logging
        from ensemble import Executor

        log = logging.getLogger(__name__)

        def work(name):
            log.debug("debug %s", name)
            log.info("info %s", name)
            logging.getLogger("noisy").info("noise")

        def own_file():
            logging.basicConfig(filename="own.log")
            log.info("own")

        with Executor(cpus=1) as pool:
            pool.submit(work, "before").result()
            logging.basicConfig(level=logging.INFO, format="[%(levelname)s] %(message)s")
            logging.getLogger("noisy").setLevel(logging.ERROR)
            pool.submit(work, "pooled").result()
            pool.options(ranks=1).submit(work, "alone").result()
            log.setLevel(logging.DEBUG)
            pool.submit(work, "more").result()
            pool.submit(own_file).result()
    """
    product.script(text)
    files = [Path(task["stderr"]) for task in product.inspect()["tasks"]]
    assert [file.read_text() if file.exists() else "" for file in files] == [
        "",
        "[INFO] info pooled\n",
        "[INFO] info alone\n",
        "[DEBUG] debug more\n[INFO] info more\n",
        "",
    ]
    assert Path("own.log").read_text() == "INFO:__main__:own\n"


def test_dask_fills_the_job(need_module):
    need_module("dask")
    import dask

    def meet(name, everybody):
        Path(f"{name}.here").touch()
        while len(list(Path().glob("*.here"))) < everybody:
            time.sleep(0.01)
        return name

    # Left to itself, Dask would keep one call in flight, and that would wait for the others for ever.
    with Executor(cpus=3) as pool, dask.config.set(num_workers=1):
        calls = [dask.delayed(meet)(name, 3) for name in "abc"]
        assert dask.compute(*calls, scheduler=pool.options(timeout=60)) == ("a", "b", "c")


def test_the_number_of_workers_is_known_before_any_job():
    pool = Executor("ornl.frontier", project="ABC123", walltime=60, nodes=2)
    sizes = [pool.options(**fields)._max_workers for fields in ({"cores_per_rank": 1}, {"gpus_per_rank": 1})]
    assert (sizes, pool.session) == ([112, 16], None)
