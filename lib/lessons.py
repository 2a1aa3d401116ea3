"""A course and its lessons. A lesson's id has two parts, so every course can have its own "intro"."""

from typing import Any

from melee import Durable


class Lesson(Durable):
    def write(self, title: str, body: str, following: str) -> None:
        self.storage.run("REPLACE INTO lesson VALUES (1, ?, ?, ?, FALSE)", title, body, following)

    def show(self, params: dict[str, str]) -> dict[str, Any] | None:
        """The view's locals. None, for a lesson that is not written yet, is a 404."""
        lesson = self.read()
        return lesson and params | lesson

    def read(self) -> dict[str, Any] | None:
        return self.storage.first("SELECT title, body, done FROM lesson")

    def complete(self) -> dict[str, Any] | None:
        """Gives the :id of the route's redirect."""
        return self.storage.first("UPDATE lesson SET done = TRUE RETURNING following AS id")


class Course(Durable):
    def setup(self) -> None:
        for name, (title, body, following) in LESSONS.items():
            Lesson.get((self.id, name)).write(title, body, following)

    def contents(self) -> dict[str, Any]:
        return {"course": self.id, "lessons": {name: Lesson.get((self.id, name)).read() for name in LESSONS}}


LESSONS = {  # each with its title, its text and the lesson that follows it
    "intro": (
        "An object is a file",
        "This lesson is an object, with a SQLite file of its own under .melee/objects/Lesson. "
        "Mark it as done, kill the server and start it again: it is still done.",
        "steps",
    ),
    "steps": (
        "A step is a transaction",
        "An object runs one method at a time. What that method writes, the timer it sets and the messages it sends "
        "are kept together, or not at all if it raises.",
        "routes",
    ),
    "routes": (
        "A route can name a method",
        "No function stands behind this page. Its route in app.py names Lesson.show and a view, and takes the id "
        "from the path. Try a lesson that does not exist: you get a 404, and no object is made.",
        "intro",
    ),
}
