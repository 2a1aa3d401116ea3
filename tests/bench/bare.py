"""The benchmark's work in bare apsw, as durable as melee's: the floor that a figure is compared with."""

import json

import apsw


class Bare:
    def __init__(self, folder):
        self.db = apsw.Connection(str(folder / "bare.sqlite"))
        self.db.pragma("journal_mode", "wal")
        self.db.pragma("synchronous", "full")
        self.db.execute(
            "CREATE TABLE pairs (key TEXT PRIMARY KEY, value TEXT);"
            "CREATE TABLE items (id INTEGER PRIMARY KEY, title TEXT NOT NULL, votes INTEGER NOT NULL)"
        )

    def close(self):
        self.db.close()

    def _get(self, key, default):
        return json.loads(self.db.execute("SELECT value FROM pairs WHERE key = ?", (key,)).get or default)

    def _put(self, key, value):
        self.db.execute(
            "INSERT INTO pairs VALUES (?1, ?2) ON CONFLICT DO UPDATE SET value = ?2", (key, json.dumps(value))
        )

    def value(self):
        return self._get("n", "0")

    def add(self):
        with self.db:
            self._put("n", value := self.value() + 1)
        return value

    def keep(self, value):
        self._put("value", value)

    def kept(self):
        return self._get("value", "null")

    def fill(self, count):
        with self.db:
            for n in range(count):
                self.db.execute("REPLACE INTO items VALUES (?, ?, ?)", (n, f"Item <{n}>", n * 7))
        return count

    def items(self):
        rows = self.db.execute("SELECT id, title, votes FROM items ORDER BY id")
        return [{"id": id, "title": title, "votes": votes} for id, title, votes in rows]
