"""What came with 0.4.0, such as stored fields, typed values and cancelling, each beside its plain counterpart.

They are apart from full_app, whose figures for starting and for memory are those of an app that never loads pydantic.
"""

from dataclasses import dataclass
from pathlib import Path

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

    def echo(self, lines: list[Line]) -> list[Line]:
        return lines

    def price_typed(self, line: Line):
        return {"cents": line.cents}

    def price_plain(self, params):
        return {"cents": int(params["cents"])}

    def on_message(self, client, message):
        pass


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

    def keep(self, lines: list[Line]):
        self.lines = lines

    def kept(self) -> list[Line]:
        return self.lines


class Calendar(Durable):
    firings: int = stored(0)

    def plan(self, cron, count):
        for key in range(count):
            self.timer(key=str(key), cron=cron)
        return count

    def on_timer(self):
        self.firings += melee.scheduled_at() == melee.now()

    def punctual(self):
        return self.firings


@melee.operation(cancellable=True)
async def hang():
    await trio.sleep_forever()


@melee.operation
def plain():
    return "plain"


@melee.operation(timeout=60)
def limited():
    return "limited"


@melee.operation(retries=1)
def retried():
    if melee.attempt() == 1:
        raise melee.Retry(after=0)
    return "retried"


@melee.operation(timeout=0.001)
async def overdue():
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

    def start_many(self, count):
        for key in range(count):
            self.outbox.start(str(key), hang, then=self.finish)

    def cancel_many(self, count):
        return sum(self.outbox.cancel(str(key)) for key in range(count))

    def operate(self, kind, count):
        """Gives how many of that kind have been answered before these."""
        operation = {"plain": plain, "limited": limited, "retried": retried, "overdue": overdue}[kind]
        for key in range(count):
            self.outbox.start(str(key), operation, then=self._count, failed=self._count_overdue)
        return self.answered(kind)

    def answered(self, kind):
        return self.storage.get(kind, 0)

    def _count(self, kind):
        self.storage.put(kind, self.answered(kind) + 1)

    def _count_overdue(self, error):
        self._count("overdue" if error.remote_class == "TimeoutError" else "failed")


CLASSES = {
    cls.__name__: cls for cls in (KeyCounter, FieldCounter, Till, KeyCart, PlainCart, TypedCart, Calendar, Starter)
}
app = App(root=Path(__file__).parent, classes=list(CLASSES.values()))


@app.get("/version")
def version(request):
    return melee.__version__


@app.post("/call/:cls/:method/:id")
def call(request):
    handle = CLASSES[request.params["cls"]].get(request.params["id"])
    result = getattr(handle, request.params["method"])(*(request.json() if request.body else ()))
    return [[vars(line) for line in result] if isinstance(result, list) else result]


app.get("/typed/:id", to=Till.price_typed, id=":id", create=True, view="price")
app.get("/plain/:id", to=Till.price_plain, id=":id", create=True, view="price")


@app.get("/room/:id")
def room(request):
    return melee.join(Till.get(request.params["id"]), protocol="chat.v1")
