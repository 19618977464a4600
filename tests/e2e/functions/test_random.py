"""Random generators that travel with a call."""

import random
import secrets
from itertools import repeat
from pathlib import Path

import numpy as np
import pytest

from ensemble.client.python.generators import Generators
from tests.support import product

WARNING = "draw the same numbers"


@pytest.fixture
def warnings(pool, capsys, monkeypatch):
    """Counts the warnings of a pool that has given none so far."""
    monkeypatch.setattr(pool._run.calls, "generators", Generators())
    return lambda: capsys.readouterr().err.count(WARNING)


@pytest.mark.parametrize(
    "draw",
    [random.random, random.gauss, np.random.rand, secrets.SystemRandom().random],
    ids=["builtin", "method", "numpy", "system"],
)
def test_a_default_generator_gives_each_call_other_numbers(pool, warnings, draw):
    arguments = (0, 1) if draw.__name__ == "gauss" else ()
    in_function = list(pool.map(lambda _: draw(*arguments), range(100)))
    as_argument = list(pool.map(lambda given: given(*arguments), repeat(draw, 100)))
    alone = pool.options(ranks=2).submit(draw, *arguments).result()
    assert len({*in_function, *as_argument, *alone}) == 202
    assert warnings() == 0


def test_a_seed_set_in_the_call_holds_for_all_names_of_the_generator(pool):
    draw = random.random
    drawn = pool.map(lambda seed: (random.seed(seed), draw(), random.seed())[1], range(3))
    assert list(drawn) == [random.Random(seed).random() for seed in range(3)]


def test_the_generator_of_pytorch(pool, warnings, need_module):
    need_module("torch")
    import torch

    default, own = torch.default_generator, torch.Generator()
    drawn = pool.map(lambda _: torch.rand(1, generator=default, dtype=torch.double).item(), range(20))
    assert (len(set(drawn)), warnings()) == (20, 0)
    list(pool.map(lambda _: own.initial_seed(), range(2)))
    assert warnings() == 1


USES = {
    "closure": lambda pool, rng: list(pool.map(lambda _: rng.random(), range(300))),
    "method": lambda pool, rng: [pool.submit(rng.random).result() for _ in range(3)],
    "argument": lambda pool, rng: list(pool.map(len, [{"rng": rng}] * 3)),
    "advancing": lambda pool, rng: [pool.submit(len, [rng, rng.random()]).result() for _ in range(3)],
    "shared": lambda pool, rng: pool.share([rng]),
    "ranks": lambda pool, rng: pool.options(ranks=2).submit(rng.random).result(),
}


@pytest.mark.parametrize("make", [random.Random, np.random.default_rng, np.random.RandomState])
@pytest.mark.parametrize("use", USES)
def test_a_generator_of_the_script_in_several_calls_gives_one_warning(pool, warnings, make, use):
    USES[use](pool, make(1))
    assert warnings() == 1


def test_a_generator_for_each_call_keeps_its_state_and_gives_no_warning(pool, warnings):
    drawn = pool.map(lambda rng: rng.random(), map(np.random.default_rng, range(1200)))
    assert list(drawn) == [np.random.default_rng(seed).random() for seed in range(1200)]
    rng = random.Random(5)
    assert pool.submit(lambda given: (given.random(), rng.random())[0], rng).result() == rng.random()
    assert warnings() == 0


def test_any_library_in_a_pipeline_and_a_module_beside_the_script(monkeypatch, tmp_path):
    Path("installed").mkdir()
    for file in ("installed/library.py", "beside.py"):
        Path(file).write_text("import random\n_default = random.Random()\ndraw = _default.random\n")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "installed"))
    done = product.script("""
        import random, sys
        import beside, library
        from ensemble import AppManager, Pipeline, Stage, Task

        drawing = [Task(function=library.draw) for _ in range(10)]
        single = Task(function=random.Random(1).random)
        copying = [Task(function=beside.draw) for _ in range(3)]

        def add():
            print("adding", file=sys.stderr)
            pipeline.add_stages(Stage(tasks=copying))

        first, second = Stage(tasks=drawing, post_exec=lambda: None), Stage(tasks=single, post_exec=add)
        pipeline = Pipeline(stages=[first, second])
        manager = AppManager()
        manager.workflow = [pipeline]
        manager.run()
        print(len({task.result for task in drawing}), len({task.result for task in copying}))
    """)
    assert done.stdout.split()[-2:] == ["10", "1"]
    before, _, after = done.stderr.partition("adding")
    assert (before.count(WARNING), after.count(WARNING)) == (0, 1)
    assert "default_rng(seed)" in after


def test_a_seed_sequence_in_several_calls_gives_one_warning(pool, warnings):
    seeds = np.random.SeedSequence(1)
    drawn = pool.map(lambda _: np.random.default_rng(seeds.spawn(1)[0]).random(), range(100))
    assert (len(set(drawn)), warnings()) == (1, 1)


def test_a_spawned_seed_for_each_call_gives_no_warning(pool, warnings):
    seeds = np.random.SeedSequence(1)
    children = seeds.spawn(50)
    given = list(pool.map(lambda seed: np.random.default_rng(seed).random(), children))
    picked = list(pool.map(lambda i: np.random.default_rng(children[i]).random(), range(50)))
    assert given == picked and len(set(given)) == 50
    advanced = [np.random.PCG64(seeds).advance(1000 * i) for i in range(5)]
    assert len(set(pool.map(lambda bits: bits.random_raw(), advanced))) == 5
    assert warnings() == 0


HELPER = """
import os, random
import numpy as np

SEED = 42
rng = np.random.default_rng(SEED)
unseeded, by_process, reseeded = np.random.default_rng(), random.Random(os.getpid()), random.Random(1)
replaced = random.Random(1)

def draw(i):
    return rng.random()

def harmless(i):
    global replaced
    replaced = random.Random(i)
    return unseeded.random() + by_process.random() + replaced.random() + SEED

def reseeding(i):
    reseeded.seed(i)
    return reseeded.random()
"""


@pytest.mark.parametrize("function", ["helper.draw", "lambda i: [helper.draw(i) for _ in 'ab']"])
def test_a_generator_that_a_module_beside_the_script_seeds(function):
    Path("helper.py").write_text(HELPER)
    done = product.script(f"""
        import sys
        import helper
        from ensemble import Executor

        with Executor() as pool:
            list(pool.map(helper.harmless, range(5)))
            list(pool.map(helper.reseeding, range(5)))
            print("drawing", file=sys.stderr)
            list(pool.map({function}, range(20)))
    """)
    before, _, after = done.stderr.partition("drawing")
    assert (before.count(WARNING), after.count(WARNING)) == (0, 1)
    assert "helper.rng is used by several calls" in after
