"""A chat room. Each browser is a client on a WebSocket, and what a step broadcasts leaves only if the step commits."""

import json
import re
import time
from typing import Any

from melee import Client, Durable, Reject, operation

WORD_SECONDS = 0.08
MENTION = re.compile(r"(?<![\w/])@bot\b(?![.@-]\w)", re.IGNORECASE)  # by itself, and not in an address or a longer name


class Room(Durable):
    def on_connect(self, client: Client) -> None:
        latest = self.storage.query("SELECT id, who, text, person FROM posts ORDER BY rowid DESC LIMIT 50")
        client.send({"history": latest[::-1]})
        self._say_who_is_here()

    def on_disconnect(self, client: Client) -> None:
        self._say_who_is_here()

    def _say_who_is_here(self) -> None:
        names = {client.state["person"]: client.state["name"] for client in self.clients()}  # two tabs are one person
        self.broadcast({"here": sorted(names.values())})

    def on_message(self, client: Client, message: str | bytes) -> None:
        name, person = client.state["name"], client.state["person"]
        match parse(message):
            case {"typing": True}:  # this stores nothing, so it never waits for the disk
                self.broadcast({"typing": name, "person": person}, skip=client)
            case {"id": str(id), "text": str(text)} if id.isalnum() and len(id) <= 40 and 0 < len(text) <= 500:
                self._post(id, name, text.encode(errors="replace").decode(), person)  # as valid UTF-8
                client.send({"stored": id})
            case _:
                raise Reject("A post needs an id, and a text of up to 500 characters.")  # this closes the client

    def _post(self, id: str, who: str, text: str, person: str | None = None) -> None:
        # After a lost connection a browser sends its post again, under the same id.
        if self.storage.run("INSERT OR IGNORE INTO posts VALUES (?, ?, ?, ?)", id, who, text, person):
            self.broadcast({"post": {"id": id, "who": who, "text": text, "person": person}})
            if MENTION.search(text):
                self._post(f"{id}-answer", "Bot", "…")
                self.outbox.start(id, answer, self.id, f"{id}-answer", text, then=self._answered, failed=self._failed)

    # The bot is slow, so it is an operation, and the room goes on meanwhile. Only its whole answer is stored.

    def show_answer(self, id: str, text: str) -> None:
        self.broadcast({"post": {"id": id, "who": "Bot", "text": text}})

    def _answered(self, text: str, room: str, id: str, question: str) -> None:
        self.storage.run("UPDATE posts SET text = ? WHERE id = ?", text, id)
        self.show_answer(id, text)

    def _failed(self, error: str, room: str, id: str, question: str) -> None:
        self.log.warning("the bot failed", error=error)
        self._answered("Sorry, I could not answer that.", room, id, question)


@operation
def answer(room: str, id: str, question: str) -> str:
    """Shows all that it has so far after each word, so a late arrival or a second run garbles nothing."""
    backwards = " ".join(word for word in reversed(question.split()) if word.lower() != "@bot")
    words = f"I am no language model, so this answer is made up. Here are your words, backwards: {backwards}".split()
    for count in range(1, len(words)):
        Room.get(room).show_answer(id, " ".join(words[:count]) + " …")
        time.sleep(WORD_SECONDS)  # a real bot would wait here for its model's next word
    return " ".join(words)


def parse(message: str | bytes) -> Any:
    try:
        return json.loads(message)
    except (ValueError, RecursionError):
        return None
