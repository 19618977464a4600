"""Carries a script's settings for `logging` to its calls, whose records then go to their stderr."""

import sys
from typing import Any, NamedTuple


class LogSettings(NamedTuple):
    levels: tuple[tuple[str, int], ...]
    """By logger."""
    threshold: int
    """The lowest level that one of the script's handlers takes."""
    format: str | None
    date_format: str | None


def of_this_process() -> LogSettings | None:
    """Returns the script's settings, or None if it has no handler that shows records."""
    if (logging := sys.modules.get("logging")) is None:
        return None
    # A logger of another class has to be made by the library that defines it.
    plain, root = logging.Logger, logging.root
    loggers = list(root.manager.loggerDict.values())
    named = [each for each in loggers if type(each) is plain and (each.level or each.handlers)]
    handlers = root.handlers or [
        handler for each in named for handler in each.handlers if type(handler) is not logging.NullHandler
    ]
    if not handlers:
        return None
    levels = ("", root.level), *[(each.name, each.level) for each in named if each.level]
    threshold = max(min([handler.level for handler in handlers]), root.manager.disable + 1)
    # Any other logger may be a library's, with a format of its own.
    own = root.handlers or [handler for each in named if each.name == "__main__" for handler in each.handlers]
    formatter: Any = own[0].formatter if own else None
    if type(formatter) is logging.Formatter and type(formatter._style) is logging.PercentStyle:
        return LogSettings(levels, threshold, formatter._fmt, formatter.datefmt)
    return LogSettings(levels, threshold, formatter and logging.BASIC_FORMAT, None)


class CallLogging:
    """Applies one script's settings after another to the process that makes calls."""

    def __init__(self) -> None:
        self._replaced: list[tuple[Any, int]] = []
        self._last_resort: Any = None

    def apply(self, stored: list[Any] | None) -> None:
        """Takes `LogSettings` as JSON has left them."""
        if not (stored or self._replaced):
            return
        import logging  # Late, since most calls need none.

        # Not a handler of the root's, which would make a call's own `basicConfig` do nothing.
        self._last_resort = self._last_resort or logging.lastResort
        logging.lastResort = self._last_resort
        while self._replaced:
            logger, level = self._replaced.pop()
            logger.setLevel(level)
        if not stored:
            return
        settings = LogSettings(*stored)
        for name, level in settings.levels:
            logger = logging.getLogger(name)
            self._replaced.append((logger, logger.level))
            logger.setLevel(level)
        # Python's own last resort is of a class that writes to whatever `sys.stderr` is at the time.
        logging.lastResort = handler = type(self._last_resort)(settings.threshold)
        handler.setFormatter(logging.Formatter(settings.format, settings.date_format))
        try:
            handler.format(logging.makeLogRecord({"name": "", "levelno": 0}))
        except (ValueError, TypeError):  # It has a field that one of the script's filters adds.
            handler.setFormatter(logging.Formatter(logging.BASIC_FORMAT))
