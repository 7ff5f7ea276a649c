"""What an application and an operator do to the SQLite files, with plain SQL and none of the bridge's code."""

import json
import sqlite3
from contextlib import closing, contextmanager
from typing import NamedTuple

UNREADABLE = {"unreadable": "{not json", "nested": '{"a": ' + "[" * 600 + "]" * 600 + "}"}


class Row(NamedTuple):
    label: str
    state: str
    is_claimed: bool
    attempts: int
    error: str | None


class File:
    def __init__(self, path):
        self.path = path
        self._table = "bridge_messages"

    @contextmanager
    def connect(self):
        with closing(sqlite3.connect(self.path, timeout=60)) as connection, connection:
            yield connection

    def insert(self, messages):
        """Returns each row whole, for `insert_again`."""
        statement = "INSERT INTO bridge_messages (queue, body, parameters, group_key) VALUES (?, ?, ?, ?) RETURNING *"
        with self.connect() as connection:
            return [
                connection.execute(
                    statement, (m.flow, m.body, UNREADABLE.get(m.kind) or json.dumps(m.parameters), m.customer)
                ).fetchone()
                for m in messages
            ]

    def insert_again(self, rows):
        """Brings back rows that were deleted, as if their acknowledgement had never been committed."""
        with self.connect() as connection:
            for row in rows:
                connection.execute(f"INSERT OR IGNORE INTO bridge_messages VALUES ({','.join('?' * len(row))})", row)

    def rows(self):
        columns = "CAST(substr(body, 1, 16) AS TEXT), state, claim IS NOT NULL, attempts, error"
        with self.connect() as connection:
            found = connection.execute(f"SELECT {columns} FROM bridge_messages").fetchall()
        return [Row(label.strip(), *others) for label, *others in found]

    def take(self, *queues):
        """Consumes those queues. Returns the parameters and body of each message, oldest first."""
        where = f"FROM {self._table} WHERE state = 'ready' AND queue IN ({','.join('?' * len(queues))})"
        with self.connect() as connection:
            if not connection.execute(f"SELECT 1 {where} LIMIT 1", queues).fetchall():
                return []
            rows = connection.execute(f"DELETE {where} RETURNING id, parameters, body", queues).fetchall()
        return [(json.loads(parameters), body) for _, parameters, body in sorted(rows)]

    def rename_table(self, name):
        """Under another name the bridge cannot use the table, but `take` still can."""
        with self.connect() as connection:
            connection.execute(f"ALTER TABLE {self._table} RENAME TO {name}")
        self._table = name

    def copy_to(self, other):
        """SQLite's online backup, which is also what `.restore` in its shell does."""
        with self.connect() as source, other.connect() as target:
            source.backup(target)
