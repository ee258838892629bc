"""Joins an executor's `logging` to its driver's.

driver: DriverSettings  --"logging", before a call, if they have changed-->  executor: LogForwarder
driver: handle_record   <--"log", ahead of the call's result--------------
"""

import contextlib
import itertools
import logging
import os
import pickle
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import cloudpickle

from flame_runner.channel import Message
from flame_runner.output import write_marked

_PLAIN = (str, int, float, bool, bytes, type(None))
_STREAM_NAMES = {1: "stdout", 2: "stderr"}
_unused_levels = itertools.count(-1, -1)


class DriverSettings:
    """The driver's levels and log files, as the message that tells an executor of them."""

    def __init__(self) -> None:
        self._probe = next(_unused_levels)
        self._message = Message("logging")

    def current(self) -> Message:
        """The same object for as long as the settings are the same."""
        # Any change of a level empties this cache, so one look-up tells that there was none.
        if self._probe in getattr(logging.root, "_cache", ()):
            return self._message
        logging.root.isEnabledFor(self._probe)
        known = [logging.root, *logging.root.manager.loggerDict.copy().values()]
        loggers = [logger for logger in known if isinstance(logger, logging.Logger)]
        levels = {str(logger.name): int(logger.level) for logger in loggers if logger.level}
        levels["root"] = int(logging.root.level)
        files = {
            str(handler.baseFilename)
            for logger in loggers
            for handler in logger.handlers
            if isinstance(handler, logging.FileHandler)
        }
        fields = (levels, int(logging.root.manager.disable), files)
        if fields != self._message.fields:
            self._message = Message("logging", fields)
        return self._message


def handle_record(message: Message, executor: str, explain: Callable[[str], str]) -> None:
    """Gives an executor's record to the driver's logger of its name. `explain` rewords traces."""
    attributes, pickled, printed = message.fields
    try:
        logger = logging.getLogger(attributes["name"])
        if not logger.isEnabledFor(attributes["levelno"]):
            return
        record = logging.makeLogRecord(attributes | {"processName": executor})
        for name, value in pickled.items():
            with contextlib.suppress(Exception):  # Its text stands in for it.
                setattr(record, name, pickle.loads(value))
        if record.exc_text:
            record.exc_text = explain(record.exc_text)
        if logger.hasHandlers():
            logger.handle(record)
        elif logger.filter(record):
            for stream, text in printed:
                write_marked(executor, stream, text.split("\n"))
    except Exception:  # A faulty filter or handler must not end the Runner.
        write_marked(executor, "stderr", traceback.format_exc().splitlines())


class LogForwarder:
    """Sends an executor's records to its driver, whose levels overrule those that are set here.

    It replaces two methods of `logging.Logger`. A handler on the root would miss loggers that do
    not propagate, be removed by `basicConfig(force=True)`, and leave other handlers to print each
    line a second time.
    """

    def __init__(self, send: Callable[[Message], None]) -> None:
        self._send = send
        self._levels: dict[str, int] = {}
        self._driver_files: set[str] = set()
        self._call_handlers = logging.Logger.callHandlers
        self._process = os.getpid()

    def follow(self, settings: Message) -> None:
        """Takes on the driver's settings. Forwarding begins with the first."""
        if not self._levels:
            self._install()
        self._levels, disabled_up_to, self._driver_files = settings.fields
        logging.disable(disabled_up_to)  # This also empties each logger's cache of its level.

    def _install(self) -> None:
        own_level = logging.Logger.getEffectiveLevel

        def get_effective_level(logger: logging.Logger) -> int:
            return self._level_of(logger) if self._forwards(logger) else own_level(logger)

        def call_handlers(logger: logging.Logger, record: logging.LogRecord) -> None:
            if not (self._forwards(logger) and self._forward(logger, record)):
                self._call_handlers(logger, record)

        logging.Logger.getEffectiveLevel = get_effective_level  # type: ignore[method-assign, assignment]
        logging.Logger.callHandlers = call_handlers  # type: ignore[method-assign, assignment]

    def _forwards(self, logger: logging.Logger) -> bool:
        """A forked child has no channel, and a logger outside the tree no match in the driver."""
        is_in_tree = logger is logging.root or logger.parent is not None
        return is_in_tree and os.getpid() == self._process

    def _level_of(self, logger: logging.Logger) -> int:
        """Goes by name, since a logger that the driver has given a level may not exist here."""
        name = logger.name
        while name:
            own = logging.root.manager.loggerDict.get(name)
            own_level = own.level if isinstance(own, logging.Logger) else logging.NOTSET
            if level := self._levels.get(name, own_level):
                return level
            name = name.rpartition(".")[0]
        return self._levels.get("root", logging.root.level)

    def _forward(self, logger: logging.Logger, record: logging.LogRecord) -> bool:
        """False if the record has a faulty format, or the driver has gone."""
        handlers = list(_handlers_of(logger))
        if not handlers and logging.lastResort:
            handlers = [logging.lastResort]
        printed: list[tuple[str, str]] = []
        """What would have been printed here, for a driver that has no handler of its own."""
        kept: list[logging.Handler] = []
        try:
            attributes, pickled = _portable(record)
            for handler in handlers:
                if record.levelno < handler.level:
                    continue
                if stream := _console_of(handler):
                    if handler.filter(record):
                        printed.append((stream, str(handler.format(record))))
                elif getattr(handler, "baseFilename", None) not in self._driver_files:
                    kept.append(handler)
            self._send(Message("log", (attributes, pickled, printed)))
        except Exception:
            return False
        for handler in kept:
            handler.handle(record)
        return True


def _handlers_of(logger: logging.Logger) -> Iterator[logging.Handler]:
    yield from logger.handlers
    if logger.propagate and logger.parent:
        yield from _handlers_of(logger.parent)


def _console_of(handler: logging.Handler) -> str | None:
    """The name of the standard stream that a handler writes to, if it does."""
    if isinstance(handler, logging.StreamHandler):
        # By descriptor, since libraries wrap the streams. Others have none, or are not open.
        with contextlib.suppress(AttributeError, OSError, ValueError):
            return _STREAM_NAMES.get(handler.stream.fileno())
    return None


def _portable(record: logging.LogRecord) -> tuple[dict[str, Any], dict[str, bytes]]:
    """A record's attributes as plain values or text, and the pickles of those that became text."""
    attributes = vars(record) | {"msg": record.getMessage(), "args": None, "exc_info": None}
    attributes.pop("relativeCreated", None)  # It counts from this process's start.
    if record.exc_info and not record.exc_text:
        attributes["exc_text"] = logging.Formatter().formatException(record.exc_info)
    pickled = {}
    for name, value in attributes.items():
        if type(value) not in _PLAIN:
            attributes[name] = _as_text(value)
            with contextlib.suppress(Exception):
                pickled[name] = cloudpickle.dumps(value)
    return attributes, pickled


def _as_text(value: object) -> str:
    try:
        return str.__str__(str(value))  # Of exactly that type, even for a subclass.
    except Exception:
        return object.__repr__(value)
