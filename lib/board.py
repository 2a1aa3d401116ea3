"""A notice board: one object with a fixed id, and a table of its own."""

from typing import Any

from melee import Durable, Reject


class Board(Durable):
    def setup(self) -> None:
        for text in ("Open this page in a second window", "Pin a note, and watch it appear in both", "Buy oat milk"):
            self.pin({"text": text})

    def items(self) -> dict[str, Any]:
        return {"items": self.storage.query("SELECT id, text FROM items ORDER BY id")}

    def pin(self, params: dict[str, str]) -> None:
        text = params.get("text", "").strip()
        if not 0 < len(text) <= 140:
            raise Reject("A note needs some text, of up to 140 characters.")
        self.storage.run("INSERT INTO items (text) VALUES (?)", text)

    def remove(self, params: dict[str, str]) -> None:
        self.storage.run("DELETE FROM items WHERE id = ?", params["item"])
