"""A course and its lessons. A lesson's id has two parts, so every course can have its own "intro"."""

from typing import Any

from melee import Durable


class Lesson(Durable):
    def write(self, title: str, body: str, following: str) -> None:
        self.storage.run("REPLACE INTO lesson VALUES (1, ?, ?, ?)", title, body, following)

    def show(self, params: dict[str, str]) -> dict[str, Any] | None:
        """The view's locals. None, for a lesson that is not written yet, is a 404."""
        lesson = self.read(params.get("visitor", ""))
        return lesson and params | lesson

    def read(self, visitor: str = "") -> dict[str, Any] | None:
        return self.storage.first(
            "SELECT title, body, EXISTS (SELECT 1 FROM done WHERE visitor IN (?, '')) AS done FROM lesson", visitor
        )

    def complete(self, params: dict[str, str]) -> dict[str, Any] | None:
        """Gives the :id of the route's redirect."""
        if visitor := params.get("visitor"):  # with no cookie, there is nobody to remember it for
            self.storage.run("INSERT OR IGNORE INTO done VALUES (?)", visitor)
        return self.storage.first("SELECT following AS id FROM lesson")


class Course(Durable):
    def setup(self) -> None:
        for name, (title, body, following) in LESSONS.items():
            Lesson.get((self.id, name)).write(title, body, following)

    def open(self) -> None:
        """Does nothing, but like any first call it runs `setup`."""

    def contents(self, params: dict[str, str]) -> dict[str, Any]:
        lessons = {name: Lesson.get((self.id, name)).read(params.get("visitor", "")) for name in LESSONS}
        return {"course": self.id, "lessons": lessons}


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
        "done",
    ),
}
