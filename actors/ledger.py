"""What the runtimes on a store share beside conversations: charges, budgets and rate limits.

A charge has an id that is chosen before its request is made, and the ledger takes each id once.
So whoever is unsure whether one was written writes it again, and a runtime that finds a turn cut
off can write an estimate that the true figures will replace, should they ever come.
"""

import os
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from typing import Literal, NamedTuple, TypeAlias

from attrs import frozen

from greenroom.providers.data import JSON
from greenroom.providers.messages import NO_USAGE, Usage, now
from greenroom.providers.prices import nanodollars
from greenroom.providers.untracked import untracked

Scope: TypeAlias = Literal["user", "account", "conversation", "all"]
Subject: TypeAlias = tuple[Scope, str]
"""Whose spending is meant: a scope and an id, which is empty for `all`."""
Grouping: TypeAlias = Literal["day", "account", "user", "provider", "model"]

DAY = 86_400_000
NEVER = 2**62


def charge_id() -> str:
    """They rise with time, so that their index grows at one end."""
    return f"{now():011x}{os.urandom(8).hex()}"


class Amounts(NamedTuple):
    """The three things that a budget can bound."""

    turns: int = 0
    tokens: int = 0
    nanodollars: int = 0

    def plus(self, other: "Amounts", sign: int = 1) -> "Amounts":
        return Amounts(*[mine + sign * theirs for mine, theirs in zip(self, other, strict=True)])


@untracked
@frozen
class Payer:
    """Whom a request is charged to."""

    user_id: str | None = None
    account: str | None = None
    conversation_id: str | None = None

    def subjects(self) -> list[Subject]:
        ids: dict[Scope, str | None] = {
            "user": self.user_id,
            "account": self.account,
            "conversation": self.conversation_id,
            "all": "",
        }
        return [(scope, id) for scope, id in ids.items() if id is not None]


NOBODY = Payer()


@untracked
@frozen
class Charge:
    """One request. With no `usage.requests`, it says that no request was made under its id."""

    id: str
    at: int
    payer: Payer = NOBODY
    provider: str = ""
    model: str | None = None
    usage: Usage = NO_USAGE
    turns: int = 0
    """1 for the first request of a turn."""
    provisional: bool = False
    """It is a guess by a runtime that did not make the request."""

    @property
    def amounts(self) -> Amounts:
        usage = self.usage
        return Amounts(self.turns, usage.total_tokens, nanodollars(usage.cost) if usage.cost else 0)


@frozen(kw_only=True)
class Selection:
    """Which charges to add up. All the conditions that are given must hold."""

    user_id: str | None = None
    account: str | None = None
    since: int = 0
    until: int = NEVER


@frozen
class Pot:
    """One subject's spending from `since` to just before `until`."""

    subject: Subject
    since: int = 0
    until: int = NEVER


@frozen
class Standing:
    spent: Amounts
    reserved: Amounts
    """By all of the subject's requests in flight."""


@frozen
class Reservation:
    """What a request in flight may yet spend. It lasts until a charge has its id."""

    id: str
    subjects: Collection[Subject]
    amounts: Amounts


class Ledger(ABC):
    """One runtime's use of it. Calls succeed or raise `StoreError`, as a `Connection`'s do."""

    @abstractmethod
    async def record(self, charges: Sequence[Charge]) -> None:
        """Add charges, as a `Change` does.

        One whose id is there already is ignored, unless the one there is provisional and it is
        not. It then gives that one its provider, model, usage and turns.
        """

    @abstractmethod
    async def sums(
        self, selection: Selection, by: Grouping | None, top: int | None = None
    ) -> Mapping[JSON, Usage]:
        """By name, which is `None` for those that have none, or by days since the epoch.

        With `top`, only so many: those that cost the most, and then those with the most tokens.
        """

    @abstractmethod
    async def unlink(self, user_id: str) -> None:
        """Take the user and the conversation off this user's charges, and keep no trace of them."""

    @abstractmethod
    async def standings(self, pots: Sequence[Pot]) -> Sequence[Standing]:
        """In a time that does not grow with the charges, but for the first look at a pot."""

    @abstractmethod
    async def reserve(
        self, reservations: Sequence[Reservation], ceilings: Mapping[Pot, Amounts]
    ) -> bool:
        """Make these in this runtime's name, but for those whose id has been charged.

        One that it has made already gets the new amounts.

        It is all or nothing: False unless in each pot, which `standings` has been asked about,
        what is spent and reserved beforehand is below the ceiling in all three amounts.
        """

    @abstractmethod
    async def holders(self) -> Collection[str]:
        """The runtimes that have reservations."""

    @abstractmethod
    async def release(self, nodes: Collection[str]) -> None:
        """Drop the reservations of these runtimes."""

    @abstractmethod
    async def shares(self, limits: Sequence[str]) -> Sequence[tuple[int, JSON]]:
        """The version and the data that were last put for each rate limit, or `(0, None)`."""

    @abstractmethod
    async def put_shares(self, shares: Mapping[str, tuple[int, JSON]]) -> None:
        """Each is ignored unless its version is one more than the stored one."""
