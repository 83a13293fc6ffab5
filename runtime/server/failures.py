"""What a client is told of an error."""

from collections.abc import Mapping

from greenroom.providers.errors import (
    AbortError,
    ArgumentError,
    BusyError,
    GreenroomError,
    LimitError,
    NoProviderError,
    ProviderError,
    StoreError,
)

_STATUS = {ArgumentError: 400, AbortError: 409, BusyError: 409, LimitError: 413}
# What these say of keys, hosts and paths is for the operator.
_PRIVATE: Mapping[type, str] = {
    NoProviderError: "No model can take this message now.",
    ProviderError: "The model could not answer: try again.",
    StoreError: "The conversation could not be read or saved: try again.",
}


def explain(error: Exception, operator: bool) -> str:
    if not isinstance(error, GreenroomError):
        return f"The answer failed with {type(error).__name__}."
    private = (text for kind, text in _PRIVATE.items() if isinstance(error, kind) and not operator)
    return next(private, str(error))


def status_of(error: GreenroomError) -> int:
    closing = isinstance(error, AbortError) and error.interrupted
    return 503 if closing else _STATUS.get(type(error), 503)
