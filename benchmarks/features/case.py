"""The list of cases. Each is a row of the table that is named for its module."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Case:
    play: Callable
    title: str
    size: int
    runtime: dict


CASES = {}


def case(title, size, **runtime):
    """A case yields once, when it is prepared. What it does after that is measured.

    `title` has a place for the size. The other arguments are for `open_runtime`.
    """

    def register(function):
        CASES[function.__name__] = Case(function, title, size, runtime)
        return function

    return register
