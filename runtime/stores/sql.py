"""The tables and statements of the SQL stores, written once for both dialects.

Every statement takes its many rows as one JSON array and gives one JSON value back. A whole batch
of changes is a single call of a routine inside the database. So a batch costs one round trip, and
no lock is ever held while Python runs, or waits for the interpreter.
"""

from abc import ABC, abstractmethod

FORMAT = 1
DOCUMENTS = ("head", "body", "url")
"""The columns that hold JSON, and with it all that people wrote. Each is the last of its table."""


class Dialect(ABC):
    prefix: str
    """Goes before the name of a table."""
    key: str
    """The type of text that sorts by code point."""
    serial: str
    """The type of a primary key that rises by itself."""

    @abstractmethod
    def parameter(self, number: int) -> str: ...

    @abstractmethod
    def rows(self, array: str, columns: str) -> str:
        """A table `r` made from a JSON array of arrays, with `n` for each one's index.

        A `#` before a column's name makes it a number.
        """

    @abstractmethod
    def strings(self, array: str) -> str:
        """A query for the strings in a JSON array."""

    @abstractmethod
    def joined(self, text: str) -> str:
        """An aggregate that joins `text` with commas."""

    @abstractmethod
    def quoted(self, text: str) -> str:
        """`text` as a JSON string."""

    @abstractmethod
    def on_delete(self, table: str, when: str, body: str) -> str:
        """A statement that creates a trigger."""

    def schema(self) -> list[str]:
        t, key = self.prefix, self.key
        message = f"user_key {key}, files TEXT, body TEXT NOT NULL"
        mine = f"digest IN ({self.strings('OLD.files')})"
        unused = f"FROM {t}file_uses WHERE {mine} AND uses = 0"
        release = f"""UPDATE {t}file_uses SET uses = uses - 1 WHERE {mine};
            DELETE FROM {t}files WHERE digest IN (SELECT digest {unused}); DELETE {unused};"""
        return [
            f"""CREATE TABLE {t}conversations (
                id {key} NOT NULL PRIMARY KEY, version TEXT NOT NULL, user_key {key},
                used_at BIGINT NOT NULL, unfinished INTEGER NOT NULL, head TEXT NOT NULL)""",
            f"""CREATE TABLE {t}messages (
                conversation {key} NOT NULL, system INTEGER NOT NULL, position BIGINT NOT NULL,
                id {key} NOT NULL, {message}, PRIMARY KEY (conversation, system, position))""",
            f"""CREATE TABLE {t}inbox (
                seq {self.serial}, conversation {key} NOT NULL, turn_id {key} NOT NULL,
                {message})""",
            f"""CREATE TABLE {t}receipts (
                conversation {key} NOT NULL, turn_id {key} NOT NULL, body TEXT NOT NULL,
                PRIMARY KEY (conversation, turn_id))""",
            f"CREATE TABLE {t}files (digest {key} NOT NULL PRIMARY KEY, url TEXT NOT NULL)",
            # Apart from the file, since SQLite writes a whole row again when any of it changes.
            f"CREATE TABLE {t}file_uses (digest {key} NOT NULL PRIMARY KEY, uses BIGINT NOT NULL)",
            f"CREATE INDEX by_user ON {t}conversations (user_key, id) WHERE user_key IS NOT NULL",
            f"CREATE INDEX by_unfinished ON {t}conversations (id) WHERE unfinished = 1",
            f"""CREATE INDEX by_speaker ON {t}messages (user_key, conversation)
                WHERE user_key IS NOT NULL""",
            f"CREATE INDEX by_conversation ON {t}inbox (conversation)",
            self.on_delete("messages", "OLD.files IS NOT NULL", release),
            self.on_delete("inbox", "OLD.files IS NOT NULL", release),
        ]

    def moved(self, array: str) -> str:
        """A query for those of the rows `(id, version)` whose head has another version."""
        return f"""SELECT n FROM {self.rows(array, "id version")} WHERE r.version <>
            coalesce((SELECT version FROM {self.prefix}conversations WHERE id = r.id), '')"""

    def losers(self) -> str:
        """The indexes of those rows of the first parameter that have `moved`."""
        return self.array("n", f"({self.moved(self.parameter(1))}) m")

    def steps(self, argument: str) -> list[tuple[str, str]]:
        """What the routine does once no head has moved: statements, each with the set it reads.

        The sets are the fields of `rows.Write`. `argument` goes before their names.
        """
        t = self.prefix

        def given(name: str) -> str:
            # Most sets are empty, and SQLite would still build a table for each.
            return f"{argument}{name} <> '[]'"

        def insert(name: str, table: str, columns: str, rest: str = "") -> tuple[str, str]:
            names = ", ".join(columns.replace("#", "").split())
            return name, (
                f"""INSERT INTO {t}{table} ({names})
                SELECT {names} FROM {self.rows(argument + name, columns)}
                WHERE {given(name)} {rest}"""
            )

        def delete(name: str, table: str, columns: str) -> tuple[str, str]:
            def among(names: str) -> str:
                return f"({names}) IN (SELECT {names} FROM {self.rows(argument + name, columns)})"

            indexed, *others = columns.split()
            # `IS TRUE` makes it a filter. As a join it would scan a conversation for each row.
            rest = f"AND ({among(', '.join(columns.split()))}) IS TRUE" if others else ""
            return name, f"DELETE FROM {t}{table} WHERE {given(name)} AND {among(indexed)} {rest}"

        head = "id version user_key #used_at #unfinished head"
        anew = ", ".join(f"{name} = excluded.{name}" for name in head.replace("#", "").split()[1:])
        return [
            # A plain insert, so that only one of two that create a conversation can win.
            insert("created", "conversations", head, "ORDER BY n"),
            insert("updated", "conversations", head, f"ON CONFLICT (id) DO UPDATE SET {anew}"),
            # Before the removals, so that a file outlives its move from inbox to history.
            insert(
                "used",
                "file_uses",
                "digest #uses",
                "ORDER BY n ON CONFLICT (digest)"
                " DO UPDATE SET uses = file_uses.uses + excluded.uses",
            ),
            insert("attached", "files", "digest url", "ON CONFLICT DO NOTHING"),
            delete("erased", "conversations", "id"),
            delete("erased", "receipts", "conversation"),
            delete("cleared", "messages", "conversation"),
            delete("cleared", "inbox", "conversation"),
            delete("removed", "messages", "conversation id"),
            delete("dropped", "inbox", "conversation turn_id"),
            insert("appended", "messages", "conversation #system #position id user_key files body"),
            insert("queued", "inbox", "conversation turn_id user_key files body", "ORDER BY n"),
            insert(
                "receipted",
                "receipts",
                "conversation turn_id body",
                "ON CONFLICT (conversation, turn_id) DO UPDATE SET body = excluded.body",
            ),
        ]

    def array(self, item: str, source: str) -> str:
        """A query for a JSON array, in no particular order."""
        return f"SELECT '[' || coalesce({self.joined(item)}, '') || ']' FROM {source}"

    def each(self, columns: str, query: str) -> str:
        """Runs `query` for each row `r` of the first parameter. Gives pairs of index and answer."""
        source = self.rows(self.parameter(1), columns)
        return self.array(_list("r.n", f"coalesce(({query}), 'null')"), source)

    def _messages(self, table: str, order: str, rest: str) -> str:
        found = f"SELECT {order}, body FROM {self.prefix}{table} WHERE conversation = r.id {rest}"
        return f"({self.array(_list(order, 'body'), f'({found}) m')})"

    def load(self) -> str:
        """The second parameter is the length of the tail."""
        tail = f"AND system = 0 ORDER BY position DESC LIMIT {self.parameter(2)}"
        view = _list(
            "head",
            self._messages("messages", "position", "AND system = 1"),
            self._messages("messages", "position", tail),
            self._messages("inbox", "seq", ""),
        )
        return self.each("id", f"SELECT {view} FROM {self.prefix}conversations WHERE id = r.id")

    def history(self) -> str:
        span = "AND system IN (0, 1) AND position >= r.start AND position < r.stop"
        return self.each(
            "id #start #stop", f"SELECT {self._messages('messages', 'position', span)}"
        )

    def version(self) -> str:
        query = f"SELECT {self.quoted('version')} FROM {self.prefix}conversations WHERE id = r.id"
        return self.each("id", query)

    def receipt(self) -> str:
        where = "conversation = r.id AND turn_id = r.turn"
        return self.each("id turn", f"SELECT body FROM {self.prefix}receipts WHERE {where}")

    def file(self) -> str:
        return f"SELECT url FROM {self.prefix}files WHERE digest = {self.parameter(1)}"

    def search(self, given: list[str], unfinished: bool | None) -> str:
        """The parameters are the values of the `given` conditions, and then the limit."""
        t = self.prefix
        conditions = {
            "user": "user_key = {0}",
            "speaker": f"""id IN (SELECT conversation FROM {t}messages WHERE user_key = {{0}}
                UNION ALL SELECT conversation FROM {t}inbox WHERE user_key = {{0}})""",
            "first": "id >= {0}",
            "before": "id < {0}",
            "after": "id > {0}",
            "used_before": "used_at < {0}",
        }
        where = [conditions[name].format(self.parameter(n)) for n, name in enumerate(given, 1)]
        where.append("true" if unfinished is None else f"unfinished = {unfinished:d}")
        found = f"""SELECT id, head FROM {t}conversations WHERE {" AND ".join(where)}
            ORDER BY id LIMIT {self.parameter(len(given) + 1)}"""
        return self.array(_list(self.quoted("id"), "head"), f"({found}) c")


def _list(*items: str) -> str:
    return "'[' || " + " || ',' || ".join(items) + " || ']'"
