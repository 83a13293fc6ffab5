"""The store that keeps conversations in a file, which the processes of one machine can share."""

import os
import sqlite3
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager, closing, contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from greenroom.actors.store import Connection, Signal, Store
from greenroom.providers.errors import ArgumentError, StoreError

from . import sql_ledger
from .batch import Outage
from .database import Link, SQLConnection, checked_format, checked_timeout
from .rows import SETS, SetName, Write, arguments
from .schema import DOCUMENTS, FORMAT, HOUR
from .sql import Dialect
from .sqlite_lock import FileLock, create, creating
from .sqlite_presence import FolderPresence

T = TypeVar("T")

_APPLICATION = int.from_bytes(b"Grnr")
_PAGE = 512
_OVERFLOW, _LOCAL = _PAGE - 4, (_PAGE - 12) * 32 // 255 - 23  # From SQLite's file format.
_LOG_BYTES = 4_000_000
_UNSPILLED = 40_000_000 // _PAGE
"""Pages of one write that stay in memory. Those that spill early are read and written again."""
_SETTINGS = f"""
    PRAGMA synchronous = FULL; PRAGMA fullfsync = ON; PRAGMA secure_delete = ON;
    PRAGMA temp_store = MEMORY; PRAGMA cache_size = -8000; PRAGMA cache_spill = {_UNSPILLED};
    PRAGMA wal_autocheckpoint = 0; PRAGMA journal_size_limit = {_LOG_BYTES};
"""
_ADVICE = {
    "BUSY": "another process holds its write lock; end or resume that process",
    "CANTOPEN": "check that it is a file, in a folder that this user may write to",
    "READONLY": "let this user write to the file and its folder",
    "FULL": "make room on the disk",
    "IOERR": "check the disk, its free space and any quota",
    "NOTADB": "name another file",
    "CORRUPT": "restore it from a backup",
}


class SQLiteStore(Store):
    """What `"sqlite:///PATH"` gives. A call waits `timeout` seconds for another process's lock."""

    def __init__(self, path: str | os.PathLike[str], *, timeout: float = 10) -> None:
        if os.fspath(path) in ("", ":memory:") or "\0" in os.fspath(path):
            raise ArgumentError("SQLite needs a file's path. For no file at all, use store=None.")
        self.path = Path(os.path.realpath(os.path.expanduser(path)))
        self._timeout = checked_timeout(timeout)

    def __repr__(self) -> str:
        return f"SQLiteStore({str(self.path)!r})"

    def connect(
        self, on_signal: Callable[[Signal], None]
    ) -> AbstractAsyncContextManager[Connection]:
        presence = FolderPresence(Path(f"{self.path}-nodes"), on_signal)
        return SQLConnection(_SQL, lambda: _Link(self.path), presence, self._timeout).opened()


class _SQLite(Dialect):
    prefix, key, serial, row_id = "", "TEXT", "INTEGER PRIMARY KEY", "rowid"

    def parameter(self, number: int) -> str:
        return f"?{number}"

    def rows(self, array: str, columns: str) -> str:
        def cell(n: int, name: str) -> str:
            if name not in DOCUMENTS:
                return f"json_extract(value, '$[{n}]')"
            span = f"json_extract(value, '$[{n}][0]'), json_extract(value, '$[{n}][1]')"
            return f"CAST(substr(NEW.documents, {span}) AS TEXT)"

        names = columns.replace("#", "").split()
        cells = ", ".join(f"{cell(n, name)} AS {name}" for n, name in enumerate(names))
        return f"(SELECT key AS n, {cells} FROM json_each({array})) r"

    def strings(self, array: str) -> str:
        return f"SELECT value FROM json_each({array})"

    def among(self, query: str) -> str:
        return f"IN ({query})"

    def joined(self, text: str) -> str:
        return f"group_concat({text})"

    def quoted(self, text: str) -> str:
        return f"json_quote({text})"

    def trigger(self, name: str, table: str, event: str, when: str, body: str) -> list[str]:
        on = f"AFTER {event} ON {table} WHEN {when}"
        return [f"CREATE TRIGGER {table}_{name} {on} BEGIN {body} END"]

    def stored(self, document: bytes) -> bytes:
        # `secure_delete` zeroes a row, but not the copies left behind when rows were moved between
        # pages. Overflow pages never move. Leading spaces make the text fill a whole number of
        # them, and then none of it lies in the row's own page.
        least = len(document) + _LOCAL
        # Of a row that keeps its size, SQLite writes only the pages that differ. So a large record
        # gets room to vary in, of under 1%.
        unit = _OVERFLOW * (1 + least // 65_536)
        return document.rjust(least + -least % unit)

    def widen_conversations(self) -> list[str]:
        # A new table, since the document has to stay the last column.
        kept = "id, version, user_key, used_at, unfinished, record"
        return [
            "PRAGMA legacy_alter_table = ON",  # Or a reader's views would follow the old table.
            "ALTER TABLE conversations RENAME TO old_conversations",
            self.table("conversations"),
            f"""INSERT INTO conversations (used_hour, waiting, {kept})
                SELECT used_at / {HOUR}, 0, {kept} FROM old_conversations ORDER BY id""",
            "DROP TABLE old_conversations",
        ]


class _Documents(bytearray):
    """A batch's documents end to end. Inside its JSON, each would be escaped, parsed and copied."""

    def add(self, document: bytes) -> tuple[int, int]:
        """Returns its span, for `substr`."""
        start, stored = len(self) + 1, _SQL.stored(document)
        self.extend(stored)
        return start, len(stored)


_SQL = _SQLite()
_STEPS = [
    ("expected", f"SELECT RAISE(ABORT, 'moved') WHERE EXISTS ({_SQL.moved('NEW.expected')})"),
    (
        "ceilings",
        f"SELECT RAISE(ABORT, 'full') WHERE EXISTS ({sql_ledger.overdrawn(_SQL, 'NEW.ceilings')})",
    ),
    *_SQL.steps("NEW."),
    *sql_ledger.steps(_SQL, "NEW."),
]


class _Routine:
    """The steps for some of the sets. SQLite has no stored routines, but a view's trigger does."""

    def __init__(self, name: str, sets: Sequence[SetName]) -> None:
        self.sets = sets
        columns = [*sets, "documents"]
        self.definition = f"""
            CREATE TEMP VIEW {name} AS SELECT {", ".join(f"NULL AS {each}" for each in columns)};
            CREATE TEMP TRIGGER apply_{name} INSTEAD OF INSERT ON {name} BEGIN
                {"".join(f"{statement};" for read, statement in _STEPS if read in sets)}
            END;
        """
        self.call = f"INSERT INTO {name} VALUES ({', '.join('?' * len(columns))})"


_ANY = _Routine("batch", SETS)
_USUAL = _Routine(
    "usual_batch",
    [
        *("expected", "created", "updated", "dropped", "done", "appended", "queued"),
        *("receipted", "owed", "charged", "named"),
    ],
)
"""For what turns write, since a step costs time even when its set is empty."""


class _Link(Link):
    def __init__(self, path: Path) -> None:
        self._path = path
        self._db: sqlite3.Connection | None = None
        self._upkeep = FileLock(Path(f"{path}-lock"))
        """Held to migrate, and to move the log into the file."""
        self._next_look = 0.0
        self._mover: threading.Thread | None = None
        self._older = False

    def format(self, deadline: float) -> int:
        with self._explained():
            create(self._path)
            # A journal is that of a migration: one under way, or one that will take time to undo.
            self._older |= all(Path(f"{self._path}-{end}").exists() for end in ("lock", "journal"))
            if self._older and not self._upkeep.acquire():
                return 1
            try:
                found = self._patiently(deadline, self._create_if_blank)
            except Outage:
                if self._upkeep.acquire():
                    raise
                found = 1
        self._older = found < FORMAT
        if self._older:
            self._disconnect()  # So that whoever migrates has the file to itself.
        else:
            self._upkeep.release()
        return found

    def _create_if_blank(self, db: sqlite3.Connection) -> int:
        if not self._format(db):
            self._path.chmod(0o600)
            db.execute(f"PRAGMA page_size = {_PAGE}")
            with db:
                db.execute("BEGIN IMMEDIATE")
                if not self._format(db):
                    for statement in _SQL.schema():
                        db.execute(statement)
                    db.execute(f"PRAGMA application_id = {_APPLICATION}")
                    db.execute(f"PRAGMA user_version = {FORMAT}")
        if not os.access(self._path, os.W_OK):
            raise StoreError(f"{self._path} is read-only: {_ADVICE['READONLY']}.")
        return self._format(db)

    def _format(self, db: sqlite3.Connection) -> int:
        """0 if nothing is there yet. Raises if what is there is not for this version."""
        application, version, pages = db.execute(
            "SELECT * FROM pragma_application_id, pragma_user_version, pragma_page_count"
        ).fetchone()
        if application == _APPLICATION:
            return checked_format(version, str(self._path))
        # Inside a transaction an empty file has one page. SQLite takes a lone byte for nothing.
        if pages > db.in_transaction or self._path.stat().st_size == 1:
            raise StoreError(f"{self._path} is not a Greenroom database: name another file.")
        return 0

    def begin_migration(self, deadline: float) -> bool:
        with self._explained():
            if not self._upkeep.acquire():
                time.sleep(0.05)
                return False
        if self.format(deadline) == FORMAT:
            return False
        # Each page read searches the whole log, so one huge transaction in it takes quadratic time.
        # The log can be left only while nobody else has the file open.
        with suppress(Outage):
            self.read(time.monotonic() + 0.5, "PRAGMA journal_mode = DELETE")
        self.read(deadline, "PRAGMA temp_store = FILE")  # An index's keys may not fit in memory.
        self.read(deadline, "BEGIN EXCLUSIVE")
        assert self._db is not None
        # A damaged record must not keep the others from being read.
        self._db.text_factory = lambda text: text.decode(errors="replace")
        return True

    def end_migration(self, deadline: float) -> None:
        self.read(deadline, f"PRAGMA user_version = {FORMAT}")
        self.read(deadline, "COMMIT")
        # With a log, the file still has the old pages. The long first pass holds up no writer.
        with suppress(StoreError):
            self._checkpoint(time.monotonic() + 1, "PASSIVE")
            until = time.monotonic() + 1
            while not self._checkpoint(until, "TRUNCATE") and time.monotonic() < until:
                time.sleep(0.005)
        self.close()  # The next call opens it with the usual settings.

    def prepare(self, deadline: float) -> None:
        if self.read(deadline, "PRAGMA journal_mode = WAL") != "wal":
            raise StoreError(f"SQLite cannot keep a log beside {self._path}: use a local disk.")
        self._patiently(deadline, lambda db: db.executescript(_ANY.definition + _USUAL.definition))

    def read(self, deadline: float, sql: str, *parameters: object) -> str | None:
        found = self._patiently(deadline, lambda db: db.execute(sql, parameters).fetchone())
        return found[0] if found else None

    def write(self, deadline: float, writes: Sequence[Write]) -> bool:
        documents = _Documents()
        routine = _USUAL if set().union(*writes).issubset(_USUAL.sets) else _ANY
        given = [*arguments(writes, documents.add, routine.sets), documents]

        def call(db: sqlite3.Connection) -> bool:
            try:
                db.execute(routine.call, given)
            except sqlite3.IntegrityError as error:
                if error.sqlite_errorname == "SQLITE_CONSTRAINT_TRIGGER":
                    return False
                raise
            return True

        large = len(documents) > _LOG_BYTES
        if self._mover and (large or not self._moving):
            self._mover.join()
            self._mover = None
            self._keep_log_short()
        applied = self._patiently(deadline, call)
        # Erasing writes zeroes, as many as the files that go with it.
        erased = any("cleared" in write or "removed" in write for write in writes)
        if not self._moving and (large or (erased and self._log_size() > 2 * _LOG_BYTES)):
            self._mover = threading.Thread(target=self._move_log, name="greenroom-log", daemon=True)
            self._mover.start()
        elif not self._mover and time.monotonic() > self._next_look:
            self._keep_log_short()
        return applied

    @property
    def _moving(self) -> bool:
        return self._mover is not None and self._mover.is_alive()

    def _move_log(self) -> None:
        """Copy a large write into the file while others write, so that none waits for that."""
        with suppress(StoreError), closing(_Link(self._path)) as link:
            link._checkpoint(time.monotonic() + 1, "PASSIVE")

    def _log_size(self) -> int:
        try:
            return os.stat(f"{self._path}-wal").st_size
        except OSError:
            return 0

    def _keep_log_short(self) -> None:
        pause = 0.1
        with suppress(StoreError):  # The write stands, and a later one tries again.
            too_long = self._log_size() > _LOG_BYTES
            # Not PASSIVE, which other processes' writes would keep from ever finishing.
            if too_long and not self._checkpoint(time.monotonic() + pause, "RESTART"):
                pause = 0.5  # It may be a long read, and each try holds up the writers.
        self._next_look = time.monotonic() + pause

    def _checkpoint(self, deadline: float, mode: str) -> bool:
        """Move the log into the file. False if another connection was in the way.

        Before 3.51.3, SQLite can lose commits if a writer starts the log afresh just as a
        checkpoint begins (its "WAL-reset bug"). A writer does so only when all of the log is in
        the file. So one connection checkpoints at a time, and it first adds a page to the log.
        """
        with self._explained():
            if not self._upkeep.acquire():
                return False
        try:
            self.read(deadline, f"PRAGMA application_id = {_APPLICATION}")
            return not self.read(deadline, f"PRAGMA main.wal_checkpoint({mode})")
        finally:
            self._upkeep.release()

    def scrub(self, deadline: float) -> bool:
        if self._mover:
            self._mover.join(0.005 if time.monotonic() < deadline else None)
            if self._moving:
                return False
        # Deleting zeroed the pages. Their old contents are still in the log, and in the file.
        if self._checkpoint(deadline, "TRUNCATE"):
            return True
        if time.monotonic() > deadline:
            raise Outage(
                f"It is erased, but a copy stays in the log of {self._path} while another program"
                " reads that file: erase again when it has finished."
            )
        time.sleep(0.005)
        return False

    def close(self) -> None:
        if self._mover:
            self._mover.join()
        self._disconnect()
        self._upkeep.release()

    def _disconnect(self) -> None:
        if self._db is not None:
            self._db.close()
            self._db = None

    def _patiently(self, deadline: float, call: Callable[[sqlite3.Connection], T]) -> T:
        """SQLite's own wait backs off to a try in 100 ms, which a busy neighbour would starve."""
        with self._explained():
            while True:
                try:
                    return call(self._db or self._open())
                except sqlite3.OperationalError as error:
                    if _kind(error) != "BUSY" or time.monotonic() > deadline:
                        raise
                time.sleep(0.001)

    def _open(self) -> sqlite3.Connection:
        with creating:
            uri = f"{self._path.as_uri()}?mode=rw"
            db = sqlite3.connect(uri, timeout=0.03, isolation_level=None, uri=True)
        try:
            db.executescript(_SETTINGS)
        except sqlite3.Error:
            db.close()
            raise
        self._db = db
        return db

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            kind = _kind(error)
            if kind == "BUSY":
                raise Outage(f"Cannot use {self._path}: {_ADVICE[kind]}.") from None
            if not kind:  # The driver's own complaint of bad UTF-8, which quotes what was read.
                raise StoreError("A stored record is damaged: restore it from a backup.") from None
            advice = f"; {_ADVICE[kind]}" if kind in _ADVICE else ""
            raise StoreError(f"Cannot use {self._path}: {error}{advice}.") from None
        except OSError as error:
            advice = _ADVICE["CANTOPEN"]
            raise StoreError(f"Cannot use {self._path}: {error.strerror}; {advice}.") from None


def _kind(error: sqlite3.Error) -> str:
    return getattr(error, "sqlite_errorname", "SQLITE_").split("_")[1]
