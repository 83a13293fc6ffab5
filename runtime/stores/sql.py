"""The statements of the SQL stores, written once for both dialects.

Every statement takes its many rows as one JSON array and gives one JSON value back. A whole batch
of changes is a single call of a routine inside the database. So a batch costs one round trip, and
no lock is ever held while Python runs, or waits for the interpreter.
"""

from abc import ABC, abstractmethod

from greenroom.actors.overview import KEPT_TURNS, TRIMMED_BY

from .schema import HOUR, INDEXES, SET_ASIDE, SPOKEN, SYSTEM, TABLES, count_in_totals, message_key


class Dialect(ABC):
    """The few things that SQLite and PostgreSQL spell differently, and all built on them."""

    prefix: str
    """Goes before the name of a table."""
    key: str
    """The type of text that sorts by code point."""
    serial: str
    """The type of a primary key that rises by itself."""
    row_id: str
    """The hidden column that says where a row is."""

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
    def among(self, query: str) -> str:
        """The end of a condition that a value is one of those that `query` gives."""

    @abstractmethod
    def joined(self, text: str) -> str:
        """An aggregate that joins `text` with commas."""

    @abstractmethod
    def quoted(self, text: str) -> str:
        """`text` as a JSON string."""

    @abstractmethod
    def trigger(self, name: str, table: str, event: str, when: str, body: str) -> list[str]:
        """Statements that create a trigger, which runs after `event` for each row."""

    @abstractmethod
    def stored(self, document: bytes) -> bytes:
        """A document as its column holds it."""

    @abstractmethod
    def widen_conversations(self) -> list[str]:
        """Statements that give format 1's `conversations` the columns of format 2."""

    def table(self, name: str) -> str:
        columns = TABLES[name].format(key=self.key, serial=self.serial)
        return f"CREATE TABLE IF NOT EXISTS {self.prefix}{name} ({columns})"

    def tables(self) -> list[str]:
        """Statements that create the tables and indexes that format 1 lacks, if not all of them."""
        indexes = (
            f"CREATE INDEX IF NOT EXISTS {name} ON {self.prefix}{on}"
            for name, on in INDEXES.items()
        )
        add = count_in_totals(self.prefix, "NEW", "+")
        release = f"DELETE FROM {self.prefix}reservations WHERE request = NEW.id;"
        correct = count_in_totals(self.prefix, "OLD", "-") + add
        corrected = "OLD.provisional > NEW.provisional"
        its_texts = f"""DELETE FROM {self.prefix}error_texts
            WHERE conversation = OLD.conversation AND id = OLD.id;"""
        return [
            *map(self.table, TABLES),
            *indexes,
            *self.trigger("charged", "ledger", "INSERT", "TRUE", add + release),
            *self.trigger("corrected", "ledger", "UPDATE", corrected, correct),
            *self.trigger("deleted", "notable_turns", "DELETE", "TRUE", its_texts),
        ]

    def schema(self) -> list[str]:
        """Statements that make a new store."""
        t = self.prefix
        mine = f"digest IN ({self.strings('OLD.files')})"
        unused = f"FROM {t}file_uses WHERE {mine} AND uses = 0"
        release = f"""UPDATE {t}file_uses SET uses = uses - 1 WHERE {mine};
            DELETE FROM {t}files WHERE digest IN (SELECT digest {unused}); DELETE {unused};"""
        return [
            *self.tables(),
            *self.trigger("deleted", "messages", "DELETE", "OLD.files IS NOT NULL", release),
            *self.trigger("deleted", "inbox", "DELETE", "OLD.files IS NOT NULL", release),
        ]

    def moved(self, array: str) -> str:
        """A query for those of the rows `(id, version)` whose record has another version."""
        return f"""SELECT n FROM {self.rows(array, "id version")} WHERE r.version <>
            coalesce((SELECT version FROM {self.prefix}conversations WHERE id = r.id), '')"""

    def losers(self) -> str:
        """The indexes of those rows of the first parameter that have `moved`."""
        return self.array("n", f"({self.moved(self.parameter(1))}) m")

    def steps(self, argument: str) -> list[tuple[str, str]]:
        """What the routine does once no record has moved: statements, each with the set it reads.

        The sets are those of a `rows.Write`. `argument` goes before their names.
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

        def upsert(name: str, table: str, columns: str, key: str, changed: str) -> tuple[str, str]:
            anew = ", ".join(f"{column} = excluded.{column}" for column in changed.split())
            return insert(name, table, columns, f"ON CONFLICT ({key}) DO UPDATE SET {anew}")

        def place(table: str, where: str) -> str:
            # Not a join, which a plan made while the table was small may turn into a scan.
            return f"(SELECT {self.row_id} FROM {t}{table} found WHERE {where} LIMIT 1)"

        def update(
            name: str, table: str, columns: str, changed: str, where: str
        ) -> tuple[str, str]:
            anew = ", ".join(f"{column} = r.{column}" for column in changed.split())
            return name, (
                f"""UPDATE {t}{table} SET {anew} FROM {self.rows(argument + name, columns)}
                WHERE {given(name)} AND {table}.{self.row_id} = {place(table, where)}"""
            )

        def delete(name: str, table: str, columns: str) -> tuple[str, str]:
            """All the rows that have these values. An index must begin with the first column."""
            source, (indexed, *others) = self.rows(argument + name, columns), columns.split()
            where = f"{indexed} {self.among(f'SELECT {indexed} FROM {source}')}"
            if others:
                # `IS TRUE` makes it a filter. As a join it would scan a conversation for each row.
                names = ", ".join(columns.split())
                where += f" AND (({names}) IN (SELECT {names} FROM {source})) IS TRUE"
            return name, f"DELETE FROM {t}{table} WHERE {given(name)} AND {where}"

        def delete_each(name: str, table: str, columns: str, where: str) -> tuple[str, str]:
            places = f"SELECT {place(table, where)} FROM {self.rows(argument + name, columns)}"
            chosen = f"{self.row_id} {self.among(places)}"
            return name, f"DELETE FROM {t}{table} WHERE {given(name)} AND {chosen}"

        record = "id version user_key account_key #used_hour #used_at #unfinished #waiting record"
        task = "conversation task_key kind assistant #due_at node user_key body"
        notable = "conversation id user_key account_key concern #milliseconds body"
        # In steps, so that writers seldom wait for one another at the oldest rows.
        old = f"SELECT max(seq) / {TRIMMED_BY} * {TRIMMED_BY} - {KEPT_TURNS} FROM {t}notable_turns"
        return [
            # A plain insert, so that only one of two that create a conversation can win.
            insert("created", "conversations", record, "ORDER BY n"),
            upsert("updated", "conversations", record, "id", "version used_at unfinished record"),
            # Apart, since SQLite writes the indexes of a column that is set, changed or not.
            update(
                "updated",
                "conversations",
                record,
                "user_key account_key used_hour waiting",
                f"found.id = r.id AND {_labels('found')} <> {_labels('r')}",
            ),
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
            delete("cleared", "tasks", "conversation"),
            delete("cleared", "notable_turns", "conversation"),
            delete("removed", "error_texts", "conversation"),
            delete_each(
                "removed", "messages", "conversation id", is_message("found", "r.conversation")
            ),
            delete("dropped", "inbox", "conversation turn_id"),
            delete_each(
                "done",
                "tasks",
                "conversation task_key",
                "found.conversation = r.conversation AND found.task_key = r.task_key",
            ),
            update(
                "revised",
                "messages",
                "conversation id #kind body",
                "kind body",
                is_message("found", "r.conversation"),
            ),
            insert("appended", "messages", "conversation #kind #position id user_key files body"),
            insert("queued", "inbox", "conversation turn_id user_key files body", "ORDER BY n"),
            upsert(
                "receipted",
                "receipts",
                "conversation turn_id body",
                "conversation, turn_id",
                "body",
            ),
            upsert(
                "owed",
                "tasks",
                task,
                "conversation, task_key",
                "kind assistant due_at node user_key body",
            ),
            insert("noted", "notable_turns", notable, "ORDER BY n"),
            insert("quoted", "error_texts", "conversation id body"),
            ("noted", f"DELETE FROM {t}notable_turns WHERE {given('noted')} AND seq <= ({old})"),
        ]

    def array(self, item: str, source: str) -> str:
        """A query for a JSON array, in no particular order."""
        return f"SELECT '[' || coalesce({self.joined(item)}, '') || ']' FROM {source}"

    def each(self, columns: str, query: str) -> str:
        """Runs `query` for each row `r` of the first parameter. Gives pairs of index and answer."""
        source = self.rows(self.parameter(1), columns)
        return self.array(json_list("r.n", f"coalesce(({query}), 'null')"), source)

    def _bodies(self, table: str, order: str, rest: str = "") -> str:
        """An array of pairs of `order` and body, for the conversation `r.id`."""
        found = f"SELECT {order} AS place, body FROM {self.prefix}{table} WHERE conversation = r.id"
        return f"({self.array(json_list('place', 'body'), f'({found} {rest}) m')})"

    def load(self) -> str:
        """The second parameter is the length of the tail."""
        tail = f"ORDER BY position DESC LIMIT {self.parameter(2)}"
        view = json_list(
            "record",
            self._bodies("tasks", "0"),
            self._bodies("inbox", "seq"),
            self._bodies("messages", "position", f"AND kind = {SYSTEM}"),
            self._bodies("messages", "position", f"AND kind = {SPOKEN} {tail}"),
            self._bodies("messages", "position", f"AND kind = {SET_ASIDE} {tail}"),
        )
        return self.each("id", f"SELECT {view} FROM {self.prefix}conversations WHERE id = r.id")

    def history(self) -> str:
        span = f"""AND kind IN ({SPOKEN}, {SYSTEM}, {SET_ASIDE})
            AND position >= r.start AND position < r.stop"""
        return self.each("id #start #stop", f"SELECT {self._bodies('messages', 'position', span)}")

    def position(self) -> str:
        found = f"FROM {self.prefix}messages m WHERE {is_message('m', 'r.conversation')}"
        return self.each("conversation id", f"SELECT CAST(max(position) AS TEXT) {found}")

    def version(self) -> str:
        query = f"SELECT {self.quoted('version')} FROM {self.prefix}conversations WHERE id = r.id"
        return self.each("id", query)

    def receipt(self) -> str:
        where = "conversation = r.id AND turn_id = r.turn"
        return self.each("id turn", f"SELECT body FROM {self.prefix}receipts WHERE {where}")

    def file(self) -> str:
        return f"SELECT url FROM {self.prefix}files WHERE digest = {self.parameter(1)}"

    def search(self, given: list[str], flags: dict[str, bool]) -> str:
        """The parameters are the values of the `given` conditions, and then the limit."""
        t = self.prefix
        spoken_in = " UNION ALL ".join(
            f"SELECT conversation FROM {t}{table} WHERE user_key = {{0}}"
            for table in ("messages", "inbox", "tasks")
        )
        conditions = {
            "user": "user_key = {0}",
            "account": "account_key = {0}",
            "speaker": f"id IN ({spoken_in})",
            "first": "id >= {0}",
            "before": "id < {0}",
            "after": "id > {0}",
            "used_before": "used_at < {0}",
        }
        where = [conditions[name].format(self.parameter(n)) for n, name in enumerate(given, 1)]
        # Not parameters, which a partial index could not be chosen by.
        where += [f"{column} = {value:d}" for column, value in flags.items()]
        found = f"""SELECT id, record FROM {t}conversations WHERE {" AND ".join(where)}
            ORDER BY id LIMIT {self.parameter(len(given) + 1)}"""
        return self.array(json_list(self.quoted("id"), "record"), f"({found}) c")

    def latest(self, *, recent: bool) -> str:
        """Takes a prefix's range, the first time, the time and id to stay before, and a limit.

        The `recent` are found by their hour, and any others by their prefix.
        """
        first, last, since, at, name, limit = map(self.parameter, range(1, 7))
        id, hour = ("id || ''", f"AND used_hour >= {since} / {HOUR}") if recent else ("id", "")
        found = f"""SELECT used_at, id, version, unfinished FROM {self.prefix}conversations
            WHERE {id} >= {first} AND {id} < {last} AND used_at >= {since} {hour}
            AND (used_at, id) < ({at}, {name}) ORDER BY used_at DESC, id DESC LIMIT {limit}"""
        use = json_list("used_at", self.quoted("id"), self.quoted("version"), "unfinished")
        return self.array(use, f"({found}) c")

    def agenda(self) -> str:
        """Takes rows `(assistant)`, rows `(assistant, dead node)`, the time, and a limit.

        It gives the holders, each assistant's next time and due tasks, and the dead nodes' tasks.
        Each is the start of a range of one index.
        """
        tasks, (now, limit) = f"{self.prefix}tasks", map(self.parameter, (3, 4))

        def first(where: str) -> str:
            found = f"SELECT due_at, conversation FROM {tasks} WHERE {where}"
            pair = json_list("coalesce(due_at, 0)", self.quoted("conversation"))
            return self.array(pair, f"({found} ORDER BY due_at LIMIT {limit}) t")

        def lowest(column: str, where: str) -> str:
            return f"(SELECT {column} FROM {tasks} WHERE {where} ORDER BY {column} LIMIT 1)"

        def for_each(number: int, columns: str, query: str) -> str:
            return self.array(f"({query})", self.rows(self.parameter(number), columns))

        # It hops from one holder to the next, however many tasks each has.
        holders = f"""WITH RECURSIVE holders (holder) AS (
                SELECT {lowest("node", "node IS NOT NULL")} UNION ALL
                SELECT {lowest("node", "node > holder")} FROM holders WHERE holder IS NOT NULL)
            {self.array(self.quoted("holder"), "holders WHERE holder IS NOT NULL")}"""
        free = "assistant = r.name AND node IS NULL"
        later = lowest("due_at", f"{free} AND due_at > {now}")
        parts = (
            holders,
            for_each(1, "name", later),
            for_each(1, "name", first(f"{free} AND due_at <= {now}")),
            for_each(2, "name holder", first("node = r.holder AND assistant = r.name")),
        )
        return f"SELECT {json_list(*(f'({part})' for part in parts))}"


def json_list(*items: str) -> str:
    """An expression for a JSON array, from expressions that give JSON."""
    return "'[' || " + " || ',' || ".join(items) + " || ']'"


def is_message(table: str, conversation: str, message_id: str = "r.id") -> str:
    """A condition that a row of `messages`, called `table`, is the one with that id."""
    found = message_key(f"{table}.conversation", f"{table}.id")
    return f"{found} = {message_key(conversation, message_id)} AND {table}.id = {message_id}"


def _labels(table: str) -> str:
    keys = f"coalesce({table}.user_key, ''), coalesce({table}.account_key, '')"
    return f"({keys}, {table}.used_hour, {table}.waiting)"
