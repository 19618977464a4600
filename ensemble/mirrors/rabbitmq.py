"""Publishes a session's events to a topic exchange."""

import contextlib
import re
import time
from collections.abc import Callable
from typing import Any

import msgspec
import pika
from pika import exceptions

from ensemble.mirrors.documents import Document, Documents
from ensemble.mirrors.sink import Sink
from ensemble.mirrors.timeline import Change

EXCHANGE = "ensemble"

_CONNECT_SECONDS = 10
_ANSWER_SECONDS = 30
_PERSISTENT = 2
_NOT_FOUND = 404


def routing_key(event: Document) -> str:
    """Returns an event's routing key. Each name becomes one word, short enough for all to fit AMQP's 255 bytes."""
    names = (event[key] for key in ("ensemble", "session_id", "pipeline", "stage", "name") if key in event)
    return ".".join([event["event"], *(re.sub(r"[^A-Za-z0-9_-]", "_", name)[:50] or "_" for name in names)])


class Mirror(Sink):
    """Publishes each change as a persistent message, and connects again after an error."""

    batch = 1000

    def __init__(self, url: str, documents: Documents) -> None:
        super().__init__(url, documents)
        self._events: list[Document] = []
        self._connection: _Connection | None = None

    @staticmethod
    def check(url: str) -> None:
        pika.URLParameters(url)

    def begin(self) -> None:
        self._events.clear()

    def add(self, change: Change) -> None:
        self._events.append(self._documents.event(change))

    def send(self) -> bool:
        try:
            self._connection = self._connection or _Connection(self._url)
            self._connection.publish(self._events)
        except Exception:
            self.close()
            raise
        self._events.clear()
        return True

    def idle(self) -> None:
        if self._connection and not self._connection.keep_alive():
            self.close()

    def close(self) -> None:
        if connection := self._connection:
            self._connection = None
            connection.close()

    def describe_error(self, error: Exception) -> str:
        if isinstance(error, exceptions.ProbableAuthenticationError | exceptions.AuthenticationError):
            return "it refused the user or the password"
        if isinstance(error, exceptions.ProbableAccessDeniedError):
            return "the virtual host does not exist, or is closed to this user"
        # pika wraps the socket's error in several layers, and most of them have no text.
        inner: Any = error
        while isinstance(inner, BaseException) and not isinstance(inner, OSError):
            wrapped = [*inner.args, *getattr(inner, "exceptions", ()), getattr(inner, "exception", None)]
            if not (causes := [each for each in wrapped if isinstance(each, BaseException)]):
                break
            inner = causes[-1]
        if "Timeout" in type(inner).__name__:
            return "it does not answer"
        return getattr(inner, "strerror", "") or getattr(inner, "reply_text", "") or str(inner)


class _Connection:
    """Publishes over one connection, and waits for the broker's confirms a batch at a time.

    pika's blocking adapter would wait for each confirm in turn, and without a limit.
    """

    def __init__(self, url: str) -> None:
        parameters = pika.URLParameters(url)
        if "stack_timeout=" not in url:
            parameters.stack_timeout = _CONNECT_SECONDS
        self._error: BaseException | None = None
        self._channel: Any = None
        self._published = 0
        self._unconfirmed: set[int] = set()
        self._connection = pika.SelectConnection(
            parameters,
            on_open_callback=self._stop_loop,
            on_open_error_callback=self._fail,
            on_close_callback=self._fail,
        )

    def publish(self, events: list[Document]) -> None:
        if self._channel is None:
            self._open()
        for event in events:
            properties = pika.BasicProperties(
                content_type="application/json",
                delivery_mode=_PERSISTENT,
                message_id=event["id"],
                timestamp=int(event["time"]),
                type=event["event"],
                app_id="ensemble",
            )
            self._channel.basic_publish(EXCHANGE, routing_key(event), msgspec.json.encode(event), properties)
            self._published += 1
            self._unconfirmed.add(self._published)
        self._await(lambda: not self._unconfirmed)

    def keep_alive(self) -> bool:
        """Answers heartbeats. Returns whether the connection is still there."""
        try:
            self._run_loop(0.001)
        except Exception:
            return False
        return self._error is None

    def close(self) -> None:
        with contextlib.suppress(Exception):
            self._error = None
            self._connection.close()
            self._await(lambda: self._connection.is_closed, seconds=1)
        with contextlib.suppress(Exception):
            self._connection.ioloop.close()

    def _open(self) -> None:
        self._await(lambda: self._connection.is_open)
        # A user who may write to the exchange, but not configure it, is allowed only the passive form.
        try:
            self._declare(passive=True)
        except exceptions.ChannelClosedByBroker as error:
            if error.reply_code != _NOT_FOUND:
                raise
            self._error = None
            self._declare(passive=False)
        self._request(lambda done: self._channel.confirm_delivery(self._confirm, callback=done))

    def _declare(self, passive: bool) -> None:
        self._channel = channel = self._request(lambda done: self._connection.channel(on_open_callback=done))
        channel.add_on_close_callback(self._fail)
        self._request(
            lambda done: channel.exchange_declare(EXCHANGE, "topic", passive, durable=True, callback=done)
        )

    def _request(self, request: Callable[[Callable[[Any], None]], object]) -> Any:
        """Makes an asynchronous request, and returns the answer that its callback gets."""
        answers = []

        def done(answer: Any) -> None:
            answers.append(answer)
            self._stop_loop()

        request(done)
        self._await(lambda: bool(answers))
        return answers[0]

    def _await(self, condition: Callable[[], bool], seconds: float = _ANSWER_SECONDS) -> None:
        """Runs pika's I/O loop until `condition` holds. Raises the connection's error, or `TimeoutError`."""
        deadline = time.monotonic() + seconds
        while self._error is None and not condition():
            if (left := deadline - time.monotonic()) <= 0:
                raise TimeoutError
            self._run_loop(left)
        if self._error:
            raise self._error

    def _run_loop(self, seconds: float) -> None:
        loop = self._connection.ioloop
        timer = loop.call_later(seconds, loop.stop)
        loop.start()
        loop.remove_timeout(timer)

    def _confirm(self, frame: Any) -> None:
        answer = frame.method
        if isinstance(answer, pika.spec.Basic.Nack):
            self._fail(None, RuntimeError("it rejects messages; a queue may be full"))
        elif answer.multiple:
            self._unconfirmed = {tag for tag in self._unconfirmed if tag > answer.delivery_tag}
        else:
            self._unconfirmed.discard(answer.delivery_tag)
        if not self._unconfirmed:
            self._stop_loop()

    def _fail(self, _source: object, error: BaseException) -> None:
        self._error = self._error or error
        self._stop_loop()

    def _stop_loop(self, *_: object) -> None:
        self._connection.ioloop.stop()
