"""The pilot waits for its workers for a limited time, and longer only while they keep coming."""

import asyncio
from types import SimpleNamespace

import pytest

from ensemble.pilot import startup


@pytest.mark.parametrize(
    ("joins", "have_all_joined", "seconds"),
    [([1, 2], False, 300), ([1, 290], False, 350), ([290, 340, 390], True, 390)],
)
def test_the_wait_for_workers(monkeypatch, joins, have_all_joined, seconds):
    connections, clock = SimpleNamespace(nodes=range(10_000), size=0), SimpleNamespace(now=0)

    async def sleep(pause):
        clock.now += pause
        connections.size = sum(time <= clock.now for time in joins)

    monkeypatch.setattr(startup, "asyncio", SimpleNamespace(sleep=sleep))
    waiter = SimpleNamespace(_connections=connections, _subprocesses=SimpleNamespace(ended=lambda: None))
    assert asyncio.run(startup.Startup._until(waiter, lambda: connections.size == 3)) == have_all_joined
    assert clock.now == pytest.approx(seconds, abs=1.5)
