"""After results have moved, tasks wait until every node has looked at the directories again."""

import asyncio
from types import SimpleNamespace

from ensemble.pilot.refreshes import Refreshes


def test_it_ends_once_when_each_worker_has_answered_this_round_or_is_lost():
    async def play():
        sent, ended = {}, []
        connections = SimpleNamespace(probes="abc", has="ab".__contains__, send=sent.__setitem__)
        refreshes = Refreshes(connections)
        refreshes.start(["/shared"], lambda: ended.append(True))
        assert sent.keys() == {"a", "b"} and sent["a"][0]["directories"] == ["/shared"]
        number = sent["a"][0]["number"]
        refreshes.on_answer("a", number - 1)
        refreshes.on_lost("b")
        assert not ended
        refreshes.on_answer("a", number)
        refreshes.on_lost("a")
        assert ended == [True]

    asyncio.run(play())
