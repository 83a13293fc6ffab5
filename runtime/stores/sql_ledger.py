"""The ledger of the SQL stores: its rows, its steps in the routine, and its queries.

A total exists only for a pot that a budget has asked about, and triggers keep it current from then
on. So without budgets a charge is one row, and no two writers meet at one.
"""

from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from operator import itemgetter
from typing import Any

from greenroom.actors.ledger import (
    DAY,
    Amounts,
    Charge,
    Grouping,
    Ledger,
    Pot,
    Reservation,
    Selection,
    Standing,
    Subject,
)
from greenroom.providers.data import JSON
from greenroom.providers.errors import StoreError
from greenroom.providers.messages import Usage
from greenroom.providers.prices import dollars

from . import rows
from .rows import Write
from .schema import AMOUNTS, SCOPES
from .sql import Dialect, json_list

_TOKENS = ("input_tokens", "output_tokens", "cached_tokens", "reasoning_tokens")
_FIGURES = (*_TOKENS, "cache_write_tokens", "requests", "estimated", "nanodollars", "turns")
_CHARGE = " #".join(
    ["id #spent_at user_key account_key conversation_key provider model", "provisional", *_FIGURES]
)
_POT = "subject #since #until"
_AMOUNTS = "#turns #tokens #nanodollars"
_SAME_POT = "x.subject = r.subject AND x.since = r.since AND x.until = r.until"
_BATCH = 500


def steps(sql: Dialect, argument: str) -> list[tuple[str, str]]:
    """As `Dialect.steps`, which they follow."""
    t = sql.prefix

    def source(name: str, columns: str) -> str:
        return f"{sql.rows(argument + name, columns)} WHERE {argument}{name} <> '[]'"

    def insert(name: str, table: str, columns: str, rest: str) -> tuple[str, str]:
        names = ", ".join(columns.replace("#", "").split())
        found = f"SELECT {names} FROM {source(name, columns)}"
        return name, f"INSERT INTO {t}{table} ({names}) {found} {rest}"

    def where(name: str, column: str, query: str) -> str:
        return f"WHERE {argument}{name} <> '[]' AND {column} {sql.among(query)}"

    def opening(scope: str, condition: str) -> tuple[str, str]:
        sums = ", ".join(
            f"""(SELECT coalesce(sum({amount.format("x")}), 0) FROM {t}ledger x
                WHERE {condition} AND x.spent_at >= r.since AND x.spent_at < r.until)"""
            for amount in AMOUNTS.values()
        )
        return "opened", (
            f"""INSERT INTO {t}totals (subject, since, until, {", ".join(AMOUNTS)})
            SELECT subject, since, until, {sums} FROM {source("opened", _POT)}
            AND substr(subject, 1, 1) = '{scope}' ON CONFLICT DO NOTHING"""
        )

    anew = ", ".join(
        f"{column} = excluded.{column}"
        for column in ("provider", "model", "provisional", *_FIGURES)
    )
    users = f"SELECT digest FROM {source('unlinked', 'digest')}"
    their_keys = f"SELECT 'u' || digest FROM {source('unlinked', 'digest')}"
    their_conversations = f"""SELECT 'c' || conversation_key FROM {t}ledger
        {where("unlinked", "user_key", users)}"""
    nodes = f"SELECT node FROM {source('released', 'node')}"
    return [
        insert(
            "charged",
            "ledger",
            _CHARGE,
            f"""ON CONFLICT (id) DO UPDATE SET {anew}
            WHERE ledger.provisional > excluded.provisional""",
        ),
        # A late charge may have met one that was unlinked meanwhile, and must not name them again.
        (
            "named",
            f"""INSERT INTO {t}names (subject, body)
            SELECT subject, body FROM {source("named", "subject id body")} AND (
                SELECT r.subject IN ('u' || user_key, 'a' || account_key)
                FROM {t}ledger x WHERE x.id = r.id)
            ORDER BY subject ON CONFLICT DO NOTHING""",
        ),
        *[
            ("unlinked", f"DELETE FROM {t}{table} {where('unlinked', 'subject', subjects)}")
            for table, subjects in [
                ("totals", f"{their_keys} UNION ALL {their_conversations}"),
                ("names", their_keys),
            ]
        ],
        (
            "unlinked",
            f"""UPDATE {t}ledger SET user_key = NULL, conversation_key = NULL
            {where("unlinked", "user_key", users)}""",
        ),
        (
            "opened",
            f"""DELETE FROM {t}totals WHERE {argument}opened <> '[]'
            AND until <= (SELECT max(since) - {DAY} FROM {source("opened", _POT)})""",
        ),
        *[opening(scope, f"x.{key} = substr(r.subject, 2)") for scope, key in SCOPES.items()],
        opening("*", "TRUE"),
        ("released", f"DELETE FROM {t}reservations {where('released', 'node', nodes)}"),
        insert(
            "reserved",
            "reservations",
            f"request subject node {_AMOUNTS}",
            f"""AND (SELECT 1 FROM {t}ledger x WHERE x.id = r.request) IS NULL
            ON CONFLICT (request, subject) DO UPDATE
            SET {", ".join(f"{name} = excluded.{name}" for name in AMOUNTS)}""",
        ),
        insert(
            "shared",
            "provider_shares",
            "name #version body",
            """ORDER BY name ON CONFLICT (name)
            DO UPDATE SET version = excluded.version, body = excluded.body
            WHERE provider_shares.version = excluded.version - 1""",
        ),
    ]


def overdrawn(sql: Dialect, array: str) -> str:
    """A query for those of the rows of the set `ceilings` whose pot is full, or is not there."""
    below = " AND ".join(f"x.{name} + ({_reserved(sql, name)}) < r.{name}" for name in AMOUNTS)
    return f"""SELECT n FROM {sql.rows(array, f"{_POT} {_AMOUNTS}")} WHERE {array} <> '[]'
        AND (SELECT {below} FROM {sql.prefix}totals x WHERE {_SAME_POT}) IS NOT TRUE"""


def _reserved(sql: Dialect, amount: str) -> str:
    return f"""SELECT coalesce(sum(held.{amount}), 0) FROM {sql.prefix}reservations held
        WHERE held.subject = r.subject"""


def _subject(subject: Subject) -> str:
    scope, name = subject
    return "*" if scope == "all" else f"{scope[0]}{rows.digest_of(name)}"


def _pot(pot: Pot) -> tuple[object, ...]:
    return _subject(pot.subject), pot.since, pot.until


class SQLLedger(Ledger):
    def __init__(
        self,
        sql: Dialect,
        node: str,
        read: Callable[..., Awaitable[JSON]],
        survey: Callable[..., Awaitable[JSON]],
        write: Callable[[Write], Awaitable[bool]],
    ) -> None:
        self._sql, self._node, self._read, self._try = sql, node, read, write
        self._survey = survey
        figures = [f"x.{name}" for name in AMOUNTS] + [f"({_reserved(sql, n)})" for n in AMOUNTS]
        found = f"SELECT {json_list(*figures)} FROM {sql.prefix}totals x WHERE {_SAME_POT}"
        self._standings = sql.each(_POT, found)

    async def _write(self, write: Write) -> None:
        for _ in range(5):
            if await self._try(write):
                return
        raise StoreError("Other writers kept getting in the way: try again.")

    async def _each(self, query: str, keys: Sequence[tuple[object, ...]]) -> list[JSON]:
        found = await self._read(query, rows.encode(keys))
        return [answer for _, answer in sorted(found, key=itemgetter(0))]

    async def record(self, charges: Sequence[Charge]) -> None:
        for start in range(0, len(charges), _BATCH):
            write = Write()
            write.charge(charges[start : start + _BATCH])
            await self._write(write)

    async def sums(
        self, selection: Selection, by: Grouping | None, top: int | None = None
    ) -> Mapping[JSON, Usage]:
        sql = self._sql
        conditions = {
            "spent_at >=": selection.since,
            "spent_at <": selection.until,
            "user_key =": rows.digest_of(selection.user_id),
            "account_key =": rows.digest_of(selection.account),
        }
        given = {test: value for test, value in conditions.items() if value is not None}
        where = " AND ".join(f"{test} {sql.parameter(n)}" for n, test in enumerate(given, 1))
        named = f"(SELECT body FROM {sql.prefix}names WHERE subject = '{{}}' || grouped)"
        column, name = {
            None: ("sum(0)", "NULL"),
            "day": (f"spent_at / {DAY}", "CAST(grouped AS TEXT)"),
            "user": ("user_key", named.format("u")),
            "account": ("account_key", named.format("a")),
            "provider": ("provider", sql.quoted("grouped")),
            "model": ("model", sql.quoted("grouped")),
        }[by]
        unpriced = "CASE WHEN nanodollars IS NULL THEN " + AMOUNTS["tokens"].format("x") + " END"
        sums = [f"coalesce(CAST(sum({each}) AS TEXT), 'null')" for each in (*_FIGURES, unpriced)]
        groups = f"""SELECT {column} AS grouped, {json_list(*sums)} AS sums
            FROM {sql.prefix}ledger x WHERE requests > 0 AND {where} {"GROUP BY 1" if by else ""}"""
        if top:
            cost, tokens = (f"sum({AMOUNTS[n].format('x')})" for n in ("nanodollars", "tokens"))
            groups += f" ORDER BY {cost} DESC, {tokens} DESC LIMIT {top:d}"
        query = sql.array(json_list(f"coalesce({name}, 'null')", "sums"), f"({groups}) g")
        escaped = by in ("provider", "model")
        return {
            rows.name_of(name) if name and escaped else name: _usage(*sums)
            for name, sums in await self._survey(query, *given.values())
            if any(sums)
        }

    async def unlink(self, user_id: str) -> None:
        await self._write(Write({"unlinked": [(rows.digest_of(user_id),)]}))

    async def standings(self, pots: Sequence[Pot]) -> Sequence[Standing]:
        keys = [_pot(pot) for pot in pots]
        for _ in range(3):  # One that was just opened may be dropped by an `unlink`.
            found = await self._each(self._standings, keys)
            if all(found):
                return [Standing(Amounts(*each[:3]), Amounts(*each[3:])) for each in found]
            missing = [key for key, each in zip(keys, found, strict=True) if not each]
            await self._write(Write({"opened": missing}))
        raise StoreError("A budget's total keeps being dropped: check the machines' clocks.")

    async def reserve(
        self, reservations: Sequence[Reservation], ceilings: Mapping[Pot, Amounts]
    ) -> bool:
        reserved = [
            (each.id, _subject(subject), self._node, *each.amounts)
            for each in reservations
            for subject in each.subjects
        ]
        bounds = [(*_pot(pot), *ceiling) for pot, ceiling in ceilings.items()]
        return await self._try(Write({"reserved": reserved, "ceilings": bounds}))

    async def holders(self) -> Collection[str]:
        sql = self._sql
        nodes = f"(SELECT DISTINCT node FROM {sql.prefix}reservations) h"
        return set(await self._read(sql.array(sql.quoted("node"), nodes)))

    async def release(self, nodes: Collection[str]) -> None:
        await self._write(Write({"released": [(node,) for node in nodes]}))

    async def shares(self, limits: Sequence[str]) -> Sequence[tuple[int, JSON]]:
        sql = self._sql
        row = f"SELECT {json_list('version', 'body')} FROM {sql.prefix}provider_shares x"
        query = sql.each("name", f"{row} WHERE x.name = r.name")
        found = await self._each(query, [(limit,) for limit in limits])
        return [(each[0], each[1]) if each else (0, None) for each in found]

    async def put_shares(self, shares: Mapping[str, tuple[int, JSON]]) -> None:
        shared = [(name, version, rows.document(data)) for name, (version, data) in shares.items()]
        await self._write(Write({"shared": shared}))


def _usage(*sums: Any) -> Usage:
    read, wrote, cached, thought, written, requests, estimated, cost, _, unpriced = sums
    return Usage(
        read,
        wrote,
        cached,
        thought,
        requests,
        bool(estimated or (unpriced and cost is not None)),
        cache_write_tokens=written,
        cost=None if cost is None else dollars(cost),
    )
