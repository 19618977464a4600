"""The counts and the index that spare the scheduler a look at every node agree with such a look."""

from random import Random

from ensemble.model.shape import WHOLE_GPU, RankShape
from ensemble.scheduler.carve import carve
from ensemble.scheduler.node import Grain, hardware_of
from ensemble.scheduler.pool import NodePool, Placement
from ensemble.scheduler.rules import Rules
from ensemble.scheduler.supply import Supply
from launch_methods.layout import Layout
from tests.support.scheduler_audit import node


def test_the_places_of_each_kind_are_those_of_all_nodes_that_are_not_reserved():
    dice = Random(1)
    topologies = [
        node(8, 2, gpus=2, memory_mb=9000, scratch_mb=2**33),
        node(6),
        node(4, gpus=1, memory_mb=700),
    ]
    nodes = [hardware_of(topology) for topology in topologies * 15]
    pool, left, reserved = NodePool(nodes, Rules()), list(range(len(nodes))), []
    supply, kinds, placements = Supply(pool), {}, []
    for step in range(300):
        gpus = dice.choice([0, 0, WHOLE_GPU, WHOLE_GPU // 3])
        rank = RankShape(
            1, dice.randrange(3), dice.randint(1, 3), gpus, dice.randrange(900), dice.randrange(2)
        )
        grain, index = dice.choice(list(Grain)), dice.choice(left)
        if pool.room(index).places(rank, grain):
            held = carve(pool.free(index), ((0, rank, 1),), grain, True).held
            placements.append(Placement(Layout(()), ((index, held),), False))
            pool.take(placements[-1])
        elif placements:
            pool.give_back(placements.pop(dice.randrange(len(placements))))
        if step % 60 == 59:
            pool.remove(left.pop())
            pool.reserve(reserved := dice.sample(left, 3))
        if step % 10 == 0:
            kinds[supply.number(rank, grain)] = rank, grain
            rooms = [pool.room(index) for index in left if index not in reserved]
            expected = [sum(room.places(*kind) for room in rooms) for kind in kinds.values()]
            assert list(supply.places()) == expected
