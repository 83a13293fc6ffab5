"""The store that keeps conversations in PostgreSQL, where many machines can share them."""

import re
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager
from urllib.parse import unquote

from greenroom.actors.store import Connection, Signal, Store
from greenroom.providers.errors import ArgumentError, StoreError

from .database import Link, SQLConnection, check_format, checked_timeout
from .postgres_presence import NODES, PostgresPresence
from .postgres_session import Refused, Session, settings_from
from .rows import SETS, Write, arguments
from .sql import FORMAT, Dialect

_OWN = re.compile(r"(?<=[?&])(schema|direct_host|direct_port)=([^&]*)(?:&|$)")
_MIGRATION_LOCK = int.from_bytes(b"Greenroo")


class PostgresStore(Store):
    """What `"postgresql://..."` gives. A call waits `timeout` seconds for the server.

    The URL takes libpq's parameters and three more: `schema`, by default `greenroom`; and
    `direct_host` and `direct_port`, for the one connection that a transaction pooler cannot carry.
    """

    def __init__(self, url: str, *, timeout: float = 10) -> None:
        own = {name: unquote(value) for name, value in _OWN.findall(url)}
        self._schema = own.pop("schema", "greenroom")
        if not re.fullmatch(r"[a-z_][a-z0-9_]{0,62}", self._schema):
            raise ArgumentError("The schema's name may hold only a-z, 0-9 and _, 63 at most.")
        self._settings = settings_from(_OWN.sub("", url).rstrip("?&"))
        self._direct = self._settings | {n.removeprefix("direct_"): v for n, v in own.items()}
        self._timeout = checked_timeout(timeout)

    def connect(
        self, on_signal: Callable[[Signal], None]
    ) -> AbstractAsyncContextManager[Connection]:
        sql = _Postgres(self._schema)

        def session(settings: dict[str, str] = self._settings) -> Session:
            return Session(settings, self._timeout)

        presence = PostgresPresence(sql, session(self._direct), session(), self._timeout, on_signal)
        return SQLConnection(sql, lambda: _Link(sql, session()), presence, self._timeout).opened()


class _Postgres(Dialect):
    key, serial = 'TEXT COLLATE "C"', "BIGINT GENERATED ALWAYS AS IDENTITY PRIMARY KEY"

    def __init__(self, schema: str) -> None:
        self.name, self.prefix = schema, f'"{schema}".'

    def parameter(self, number: int) -> str:
        return f"${number}"

    def rows(self, array: str, columns: str) -> str:
        cells = ", ".join(
            f"(e->>{n})::bigint AS {c[1:]}" if c[0] == "#" else f"e->>{n} AS {c}"
            for n, c in enumerate(columns.split())
        )
        source = f"jsonb_array_elements({array}::jsonb) WITH ORDINALITY AS a (e, i)"
        return f"(SELECT i - 1 AS n, {cells} FROM {source}) r"

    def strings(self, array: str) -> str:
        return f"SELECT jsonb_array_elements_text({array}::jsonb)"

    def joined(self, text: str) -> str:
        return f"string_agg(({text})::text, ',')"

    def quoted(self, text: str) -> str:
        return f"to_json({text})::text"

    def on_delete(self, table: str, when: str, body: str) -> str:
        function = f"{self.prefix}{table}_deleted()"
        return f"""
            CREATE FUNCTION {function} RETURNS trigger LANGUAGE plpgsql
                AS $$ BEGIN {body} RETURN NULL; END $$;
            CREATE TRIGGER deleted AFTER DELETE ON {self.prefix}{table}
                FOR EACH ROW WHEN ({when}) EXECUTE FUNCTION {function}"""

    def routine(self) -> str:
        steps = (f"IF _{name} <> '[]' THEN {step}; END IF;" for name, step in self.steps("_"))
        # Plans are kept, so one made while the tables were small has to use the indexes too.
        return f"""
            CREATE FUNCTION {self.prefix}apply({", ".join(f"_{name} jsonb" for name in SETS)})
            RETURNS boolean LANGUAGE plpgsql
            SET enable_seqscan = off SET enable_hashjoin = off SET enable_mergejoin = off
            SET jit = off SET plan_cache_mode = force_generic_plan SET lock_timeout = '10s'
            AS $$ BEGIN
                PERFORM FROM {self.prefix}conversations
                    WHERE id = ANY (ARRAY(SELECT id FROM {self.rows("_expected", "id")}))
                    ORDER BY id FOR UPDATE;
                IF EXISTS ({self.moved("_expected")}) THEN RETURN false; END IF;
                {" ".join(steps)}
                IF current_setting('synchronous_commit') = 'off' THEN
                    SET LOCAL synchronous_commit = on;
                END IF;
                RETURN true;
            END $$"""


class _Link(Link):
    def __init__(self, sql: _Postgres, session: Session) -> None:
        self._sql, self._session = sql, session
        marks = ", ".join(f"${n}" for n in range(1, len(SETS) + 1))
        self._call = f"SELECT {sql.prefix}apply({marks})"

    def prepare(self, deadline: float) -> None:
        sql, where = self._sql, f"The schema {self._sql.name} in {self._session.where}"
        if self.read(deadline, "SHOW server_encoding") != "UTF8":
            raise StoreError(f"{self._session.where} cannot hold all text: use a UTF8 database.")
        tables = f"""SELECT 1 FROM pg_class c JOIN pg_namespace s ON s.oid = c.relnamespace
            WHERE s.nspname = '{sql.name}'"""
        creation = [
            *sql.schema(),
            NODES.format(sql.prefix),
            sql.routine(),
            f"CREATE TABLE {sql.prefix}greenroom_format AS SELECT {FORMAT} AS version",
        ]
        # One statement, so that a node which freezes here holds up no other.
        self._session.run(
            deadline,
            f"""DO $create$ BEGIN
                PERFORM pg_advisory_xact_lock({_MIGRATION_LOCK});
                IF EXISTS ({tables}) THEN RETURN; END IF;
                IF NOT EXISTS (SELECT FROM pg_namespace WHERE nspname = '{sql.name}') THEN
                    CREATE SCHEMA "{sql.name}";
                END IF;
                {";".join(creation)};
            END $create$""",
        )
        if self.read(deadline, f"{tables} AND c.relname = 'greenroom_format'") is None:
            raise StoreError(f"{where} is another program's: name a new one with ?schema=NAME.")
        found = self.read(deadline, f"SELECT version FROM {sql.prefix}greenroom_format")
        check_format(int(found or 0), where)

    def read(self, deadline: float, sql: str, *parameters: object) -> str | None:
        return self._session.read(deadline, sql, *parameters)

    def write(self, deadline: float, writes: Sequence[Write]) -> bool:
        try:
            return self._session.run(deadline, self._call, *arguments(writes, bytes.decode)) == "t"
        except Refused as refusal:
            # Class 40 is a deadlock or a failure to serialise.
            if refusal.state.startswith("40") or refusal.constraint == "conversations_pkey":
                return False
            raise

    def scrub(self, deadline: float) -> bool:
        return True  # The server's files are out of a client's reach.

    def close(self) -> None:
        self._session.close()
