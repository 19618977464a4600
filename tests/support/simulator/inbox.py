"""Checks what the owner of a session concludes from the client's heartbeat."""

from ensemble.coordinator.inbox import Inbox
from ensemble.session.messages import Request


class CheckedInbox(Inbox):
    """Is the real inbox, which must not take a living script for gone."""

    def __init__(self, world, *arguments):
        super().__init__(*arguments)
        self._world = world

    def news(self):
        truth = self._world.truth
        client, news = truth.client, super().news()
        says_gone = any(not isinstance(event, Request) for event in news)
        if says_gone and client is truth.client and client.is_alive:
            self._world.fail("a script that is alive is taken for gone")
        return news
