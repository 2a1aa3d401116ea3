"""An object whose operations can be dropped or time out. Each operation does what the test has put in `World`."""

import melee
from melee import App, Durable


class World:
    act = None  # called with the operation's argument


@melee.operation(cancellable=True, retries=2)
def stream(value):
    return World.act(value)


@melee.operation(cancellable=True, at_most_once=True)
def stream_once(value):
    return World.act(value)


@melee.operation
def refund(value):
    return World.act(value)


@melee.operation(timeout=60, retries=1)
def slow(value):
    return World.act(value)


@melee.operation(timeout=60, retries=3, at_most_once=True)
def slow_once(value):
    return World.act(value)


@melee.operation(timeout=0.2)
def brief(value):
    return World.act(value)


class Chat(Durable):
    def start(self, name, value=1, key="k", handles_failure=True):
        self.outbox.start(key, globals()[name], value, then=self.done, failed=self.failed if handles_failure else None)

    def start_many(self, name, first, end):
        for number in range(first, end):
            self.start(name, number, str(number))

    def cancel(self, keys):
        return [self.outbox.cancel(key) for key in keys]

    def drop(self, how):
        if how == "cancel":
            assert self.outbox.cancel("k")
        elif how == "start":
            self.start("stream", "new")
        else:
            self.destroy()

    def drop_and_raise(self, how):
        self.drop(how)
        raise melee.Reject("no")

    def drop_and_undo(self, how):
        try:
            with self.storage.transaction():
                self.drop_and_raise(how)
        except melee.Reject:
            self.storage.put("undone", True)

    def start_and_drop(self, how):
        self.start("stream")
        self.drop(how)

    def act(self, value):
        World.act(value)
        self.storage.put("cancelled", [self.outbox.pending(), self.outbox.cancel("k")])

    def done(self, result, value):
        if value == "fragile":
            World.act("then")
        self.storage.put("results", [*self.results(), "unknown" if result is melee.UNKNOWN else result])
        self.storage.put("at", melee.now())

    def failed(self, error, value):
        assert isinstance(error, str)
        self.done([error, error.remote_class, error.reason], value)

    def results(self):
        return self.storage.get("results", [])

    def value(self, key):
        return self.storage.get(key)

    def pending(self):
        return self.outbox.pending()


app = App(classes=[Chat])
chat = Chat.get("c")
