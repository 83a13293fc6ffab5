"""Structured logs that stay silent until the application configures structlog or `logging`."""

import logging
import traceback

import structlog

_standard = logging.getLogger("greenroom")
_standard.addHandler(logging.NullHandler())
_through_standard = structlog.wrap_logger(
    _standard,
    processors=[structlog.processors.KeyValueRenderer(key_order=["event"])],
    wrapper_class=structlog.stdlib.BoundLogger,
)


class _Log:
    """Fields are ids, names and numbers: never keys, message text or context."""

    def info(self, event: str, **fields: object) -> None:
        self._write(logging.INFO, event, fields)

    def warning(self, event: str, **fields: object) -> None:
        self._write(logging.WARNING, event, fields)

    def error(self, event: str, error: BaseException, **fields: object) -> None:
        # As text, because structlog's console renderer would print an exception's local variables.
        fields["exception"] = "".join(traceback.format_exception(error))
        self._write(logging.ERROR, event, fields)

    def _write(self, level: int, event: str, fields: dict[str, object]) -> None:
        if structlog.is_configured():
            logger = structlog.get_logger("greenroom")
        elif _standard.isEnabledFor(level):
            logger = _through_standard
        else:
            return
        getattr(logger, logging.getLevelName(level).lower())(event, **fields)


log = _Log()
