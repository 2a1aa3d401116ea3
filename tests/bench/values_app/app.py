"""Stored fields, typed values and cancelling, each beside its plain counterpart.

They are apart from full_app, whose figures for starting and for memory are those of an app that never loads pydantic.
"""

from dataclasses import dataclass

import trio

import melee
from melee import App, Durable, stored


@dataclass
class Line:
    name: str
    cents: int


class KeyCounter(Durable):
    def value(self):
        return self.storage.get("n", 0)

    def add(self):
        return self.storage.put("n", self.value() + 1)


class FieldCounter(Durable):
    n: int = stored(0)

    def value(self):
        return self.n

    def add(self):
        self.n += 1
        return self.n


class Till(Durable):
    def typed(self, line: Line) -> Line:
        return line

    def take_typed(self, line: Line):
        return line.cents

    def take_plain(self, line):
        return line["cents"]

    def plain(self, line):
        return line


class KeyCart(FieldCounter):
    def fill(self, count):
        self.storage.put("lines", [{"name": f"Item {n}", "cents": n} for n in range(count)])

    def append(self):
        lines = self.storage.get("lines")
        lines.append({"name": "Tea", "cents": 350})
        return len(self.storage.put("lines", lines))


class PlainCart(KeyCart):
    lines = stored([])

    def append(self):
        self.lines.append({"name": "Tea", "cents": 350})
        return len(self.lines)


class TypedCart(KeyCart):
    lines: list[Line] = stored([])

    def append(self):
        self.lines.append(Line("Tea", 350))
        return len(self.lines)


@melee.operation(cancellable=True)
async def hang():
    await trio.sleep_forever()


class Starter(Durable):
    def start(self):
        self.outbox.start("key", hang, then=self.finish)

    def delay(self):
        self.outbox.send(self.finish, None, after=3600, key="key")

    def cancel(self):
        return self.outbox.cancel("key")

    def finish(self, result):
        pass


CLASSES = {cls.__name__: cls for cls in (KeyCounter, FieldCounter, Till, KeyCart, PlainCart, TypedCart, Starter)}
app = App(classes=list(CLASSES.values()))


@app.get("/version")
def version(request):
    return melee.__version__


@app.post("/call/:cls/:method/:id")
def call(request):
    handle = CLASSES[request.params["cls"]].get(request.params["id"])
    return [getattr(handle, request.params["method"])()]
