"""The log that users write to. Each call makes one printable line, which starts with the object or request."""

from __future__ import annotations

import functools
import logging
import sys

from .._base import app_logger, headline_of, printable, seen_by_users


@seen_by_users
class Log:
    """`self.log` and `request.log`: `log.info("refreshed", feeds=3)`, written to the logger "melee.app"."""

    def __init__(self, subject: str) -> None:
        self._subject = subject

    def _write(self, level: int, message: str, /, *args: object, **fields: object) -> None:
        if app_logger.isEnabledFor(level):
            pairs = [f"{key}={value}" for key, value in fields.items()]
            text = str(message) % args if args else str(message)
            line = printable(" ".join([self._subject, text, *pairs]))
            app_logger.log(level, "%s", line, extra={"fields": fields}, stacklevel=2)

    def exception(self, message: str, /, *args: object, **fields: object) -> None:
        """Logs an error, with the one that is being handled."""
        if error := sys.exception():
            fields["error"] = headline_of(error)
        self.error(message, *args, **fields)

    debug = functools.partialmethod(_write, logging.DEBUG)
    info = functools.partialmethod(_write, logging.INFO)
    warning = functools.partialmethod(_write, logging.WARNING)
    error = functools.partialmethod(_write, logging.ERROR)
