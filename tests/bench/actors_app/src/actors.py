"""durable-actors' side of python_peer.py. melee's side is the Counter of ../../melee_app/app.py."""

from durable_actors import Actor, persisted


class Counter(Actor):
    count: int = persisted(0)

    def value(self) -> int:
        return self.count

    def add(self) -> int:
        self.count += 1
        return self.count
