"""A child that a script forks can neither use nor disturb its parent's run."""

import textwrap

from tests.support import product

PRELUDE = """
import os, sys, time
from ensemble import AppManager, Executor, Pipeline, Stage, Task
from ensemble.exceptions import EnTKError

def in_a_child(action):
    sys.stdout.flush()
    if not (child := os.fork()):
        try:
            print(action())
        except EnTKError as error:
            print("refused" if "a forked child cannot use it" in str(error) else error)
        sys.exit()
    assert os.waitpid(child, 0)[1] == 0

def fork_and_leave(how):
    sys.stdout.flush()
    if child := os.fork():
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    else:
        how()

def gate(_=None):
    while not os.path.exists("open"):
        time.sleep(0.02)
    return "passed"

def workflow(*callbacks):
    pipeline = Pipeline()
    for callback in callbacks or [None]:
        stage = Stage()
        stage.add_tasks(Task({"executable": "bash", "arguments": ["-c", "echo ran >>$SHARED/log"]}))
        if callback:
            stage.post_exec = callback
        pipeline.add_stages(stage)
    return [pipeline]

WAYS_OUT = [lambda: sys.exit(7), lambda: 1 / 0, lambda: None]
"""


def printed(text):
    return product.script(PRELUDE + textwrap.dedent(text)).stdout.split()


def test_a_child_is_refused_by_the_pool_and_exits_inside_its_block():
    assert printed("""
        with Executor() as pool:
            ended = pool.submit(abs, -1)
            ended.result()
            waiting, results = pool.submit(gate), pool.map(gate, range(3))
            in_a_child(lambda: pool.submit(abs, 1))
            in_a_child(lambda: pool.options(retries=1).map(abs, [1]))
            in_a_child(lambda: pool.share(1))
            in_a_child(waiting.result)
            in_a_child(waiting.exception)
            in_a_child(lambda: next(results))
            in_a_child(ended.result)
            in_a_child(waiting.cancel)
            in_a_child(lambda: pool.shutdown(cancel_futures=True))
            fork_and_leave(lambda: sys.exit(7))
            fork_and_leave(lambda: 1 / 0)
            open("open", "w").close()
            print(waiting.result(), *results)
    """) == [*["refused"] * 6, "1", "False", "None", "7", "1", *["passed"] * 4]
    assert product.inspect()["state"] == "DONE"


def test_a_child_of_a_futures_callback_ends_with_the_callback():
    assert printed("""
        with Executor() as pool:
            future = pool.submit(gate)
            for how in WAYS_OUT:
                future.add_done_callback(lambda _, how=how: fork_and_leave(how))
            open("open", "w").close()
    """) == ["7", "1", "0"]


def test_a_child_neither_joins_nor_ends_a_managers_run():
    assert printed("""
        manager = AppManager(autoterminate=False)
        manager.workflow = workflow(*(lambda how=how: fork_and_leave(how) for how in WAYS_OUT))
        manager.run()
        manager.workflow = workflow()
        in_a_child(manager.run)
        in_a_child(manager.terminate)
        manager.outputs = ["log"]
        manager.run()
        manager.terminate()
        print(open("log").read())
    """) == ["7", "1", "0", "refused", "None", *["ran"] * 4]
    assert product.inspect()["state"] == "DONE"


def test_what_the_parent_has_not_started_is_the_childs_to_use():
    assert printed("""
        pool, manager = Executor(), AppManager()
        manager.workflow, manager.outputs = workflow(), ["log"]
        in_a_child(lambda: pool.submit(abs, -3).result())
        in_a_child(lambda: manager.run() or open("log").read())
    """) == ["3", "ran"]
