"""Makes data.tar.xz: a data folder left by kill -9, with a message caught at each stage of format 1's delivery.

There a message stayed in its sender's file until the receiver had applied it and kept a receipt. Then the sender let
it go and took the reply, and last the receipt was dropped. A publication went to the log in app.db in the same way.

Run it from the repository's root as `PYTHONPATH=.:tests python tests/durability/format_1_killed/make.py`, and only
with a melee that writes format 1, whose private names it uses to stop each delivery. A released format's archive is
never made again.
"""

import json
import logging
import os
import signal
import tempfile
from pathlib import Path
from unittest import mock

from durability.stored_data import pack

import melee

HERE = Path(__file__).resolve().parent
START = 1_700_000_000


def load():
    """The namespace of the frozen app. Its file's name is relative, so that stored tracebacks name no machine."""
    namespace = {"__name__": "frozen_app", "__file__": str(HERE / "app.py")}
    exec(compile((HERE / "app.py").read_text(), "format_1_killed/app.py", "exec"), namespace)
    return namespace


def stop(method, chosen):
    """From now on, a method of the runner does nothing for the chosen lanes or objects."""
    real = getattr(melee._Runner, method)
    setattr(melee._Runner, method, lambda self, what, *rest: None if chosen(what) else real(self, what, *rest))


def fill(box, Peer, world):
    get = Peer.get
    melee.send(get("idle").note, "once", request_id="kept", keep=melee.FOREVER)
    get("idle").arm(500)
    get("idle").publish("read")
    box.settle()
    box.restart()  # this file has no -wal from here on

    # Let go, with the reply waiting in the sender's mailbox and the receipts not yet dropped.
    melee._drop_receipts = lambda *_: None
    stop("_wake", lambda name: name == "Peer/released")
    get("released").publish("let go")
    box.settle()
    get("released").tell("receiver", "note", "let go")
    box.settle()

    # Applied, and not let go.
    stop("_let_go", lambda lane: True)
    get("applied").tell("receiver", "note", "applied")
    get("applied").tell("receiver", "refuse", "refused")
    get("applied").tell("mayfly", "vanish", "the mayfly lived")
    get("applied").publish("read, and not let go")
    get("delayed").tell("receiver", "note", "delayed and applied", 1)
    get("gone").tell("heir", "note", "applied before its sender went")
    box.advance(1)
    stop("_consume", lambda chore: True)
    get("unread").publish("in the log, and not let go")

    # The receiver is suspended on it, or was until an operator came.
    world["broken"] = True
    for receiver in ("suspended", "resumed", "discarded"):
        get(receiver).note("began")
        get("waiting").tell(receiver, "risk", "risked")
    get("waiting").tell("suspended", "note", "behind")
    box.settle(raises=False)
    world["broken"] = False

    # In the sender's outbox only.
    stop("_deliver", lambda lane: True)
    box.operator.resume("Peer", "resumed")
    box.operator.discard("Peer", "discarded")
    get("applied").tell("receiver", "note", "behind the applied")
    get("applied").publish("behind the read")
    get("unsent").tell("newcomer", "note", "first")
    get("unsent").tell("newcomer", "note", "second")
    get("unsent").tell("newcomer", "note", "not yet due", 600)
    get("unsent").publish("in the outbox")
    get("gone").tell("heir", "note", "unsent when its sender went")
    get("gone").tell("heir", "note", "not due when its sender went", 700)
    get("gone").publish("last words")
    get("gone").vanish("gone went")
    get("reborn").note("first life")
    get("reborn").tell("midwife", "note", "from the first life")
    box.operator.destroy("Peer", "reborn")
    get("reborn").note("second life")
    box.settle()


def main():
    logging.disable()
    with tempfile.TemporaryDirectory() as data:
        if not (child := os.fork()):
            frozen = load()
            with mock.patch("tempfile.mkdtemp", return_value=data):
                box = frozen["app"].sandbox(START)
            fill(box, frozen["Peer"], frozen["world"])
            os.kill(os.getpid(), signal.SIGKILL)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
        files = {"outside.json": json.dumps({"now": START + 1}).encode()}
        for path in sorted(filter(Path.is_file, Path(data).rglob("*"))):
            files[f"data/{path.relative_to(data)}"] = path.read_bytes()
    pack(HERE, files)


if __name__ == "__main__":
    main()
