"""Reading, cutting and comparing sweeps by their columns gives what their copies would."""

from itertools import combinations

from msgspec.structs import replace

from ensemble.model import copies
from ensemble.model.shape import RankShape, Shape
from ensemble.model.sweep import Numbers, mark
from ensemble.model.task import Sweep, TaskSpec
from launch_methods.recipe import Program, Recipe

MODEL = TaskSpec(
    "task.08", Shape((RankShape(),)), Recipe((Program(mark(1)),)), f"{mark(0)}-{mark(2)}-{mark(3)}"
)
SWEEP = Sweep(MODEL, ((("a", "b"), ("x", "y")), (Numbers(5, -5, 3),), (("p", "q"),)))
COPIES = list(SWEEP.copies())


def copies_of(sweeps):
    return [copy for sweep in sweeps for copy in sweep.copies()]


def test_any_range_can_be_cut_out_of_a_product():
    for start, stop in combinations(range(SWEEP.size + 1), 2):
        assert copies_of(copies.cut(SWEEP, start, stop)) == COPIES[start:stop]
    renamed = [replace(copy, uid=f"task.{number}") for number, copy in enumerate(COPIES[1:8], 97)]
    assert copies_of(copies.cut(SWEEP, 1, 8, "task.97")) == renamed


def test_copies_are_chosen_by_uid_and_read_by_part():
    chosen = [COPIES[at] for at in (0, 1, 2, 5, 10, 11)]
    assert copies_of(copies.only(SWEEP, {copy.uid for copy in chosen})) == chosen
    assert copies.parts(SWEEP, MODEL.name) == [copy.name for copy in COPIES]


def test_copies_are_equal_by_model_and_values_however_they_are_cut():
    uids = [copy.uid for copy in COPIES]
    halves = [*copies.cut(SWEEP, 0, 4), *copies.cut(SWEEP, 4, 12)]
    edited = replace(SWEEP, axes=(*SWEEP.axes[:2], (("p", "r"),)))
    assert copies.equal_copies([SWEEP], [SWEEP]) == copies.equal_copies(halves, [SWEEP]) == set(uids)
    assert copies.equal_copies(halves, [edited]) == set(uids[::2])
    assert not copies.equal_copies([SWEEP], [replace(SWEEP, model=replace(MODEL, retries=1))])
    assert not copies.equal_copies([SWEEP], [replace(SWEEP, model=replace(MODEL, uid="task.09"))])
