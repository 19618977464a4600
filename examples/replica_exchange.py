"""Replica exchange: each replica suspends itself after a cycle, and the last to arrive swaps and resumes them."""

import math
import random
import sys
from pathlib import Path

from ensemble import AppManager, Pipeline, Stage, Task

CYCLES = 3
# Metropolis steps in a double well. It prints the last position and its energy.
WALK = """
import math, random, sys
x, temperature = map(float, sys.argv[1:3])
random.seed(sys.argv[3])
energy = lambda x: (x * x - 1) ** 2
for _ in range(2000):
    y = x + random.uniform(-0.3, 0.3)
    if random.random() < math.exp(min(0, (energy(x) - energy(y)) / temperature)):
        x = y
print(x, energy(x))
"""
dice = random.Random(1)  # Seeded, so that a resumed script would choose the same swaps.


class Replica(Pipeline):
    def __init__(self, number, temperature):
        super().__init__(f"replica-{number}")
        self.temperature, self.x, self.energy = temperature, 1.0, 0.0
        self.add_cycle()

    def add_cycle(self):
        arguments = ["-c", WALK, self.x, self.temperature, f"{self.name}-{len(self.stages)}"]
        self.walk = Task(executable=sys.executable, arguments=arguments, stdout="end")
        self.add_stages(Stage(tasks=self.walk, post_exec=self.arrive))

    def arrive(self):
        self.x, self.energy = map(float, Path(self.walk.path, "end").read_text().split())
        if len(self.stages) < CYCLES:
            self.suspend()
            if all(replica.state == "SUSPENDED" for replica in replicas):
                exchange(first=len(self.stages) % 2)


def exchange(first):
    ladder = sorted(replicas, key=lambda replica: replica.temperature)
    for cold, hot in zip(ladder[first::2], ladder[first + 1 :: 2], strict=False):
        gain = (1 / cold.temperature - 1 / hot.temperature) * (cold.energy - hot.energy)
        if dice.random() < math.exp(min(0, gain)):
            cold.temperature, hot.temperature = hot.temperature, cold.temperature
    for replica in replicas:
        replica.add_cycle()
        replica.resume()


replicas = [Replica(number, temperature) for number, temperature in enumerate((0.2, 0.3, 0.45, 0.7))]
manager = AppManager(on_failure="abort")
manager.workflow = replicas
manager.run()
for replica in replicas:
    print(replica.name, "ran", len(replica.stages), "cycles and ended at T =", replica.temperature)
