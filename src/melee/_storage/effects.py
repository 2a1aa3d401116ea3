"""What a step does beside writing to its own database: timers, messages, operations, entries and sends.

Nothing here changes the store before the step commits, so dropping the effects undoes them all.
"""

from __future__ import annotations

import json
import os
from collections.abc import Callable
from typing import Any, BinaryIO, Literal

from .._base import AnyDict, Defect, dumps, encode_value, tempfile
from .._sqlite import disk_errors
from .._turns import Close, Member, Send, Stream
from .jobs import AT_ONCE, CANCEL_TIMER, FIRST, SET_TIMER, TIMERS, Job, Task, forget_objects, select_jobs
from .store import StoreView


def _dropping_operation(action: str, key: str) -> Defect:
    return Defect(
        f"{action} would drop the operation under {key!r} before its completion. "
        "Wait for its `then`; self.outbox.pending() says what is under way."
    )


class Effects:
    """What a step does beside writing to its database, as statements that its commit runs in the store.

    In each, ?1 is the object's name. That is bound at the commit, since its class may be renamed meanwhile.
    """

    def __init__(self, store: StoreView) -> None:
        self._store = store
        self.on_job: Callable[[int, Job | None], None] | None = None  # the timeline's
        self._spool: BinaryIO | None = None
        self.clear()

    def clear(self) -> None:
        if self._spool:
            self._spool.close()
        self.statements: list[tuple[str, tuple[Any, ...]]] = []
        self.columns: AnyDict = {}  # of the object's row, as the commit leaves them
        self.tasks: list[Task] = []  # that are due once it has committed
        self.sends: list[Send] = []  # to its clients. These go to `Broadcaster`, and are not stored
        self.closed: list[Stream] = []  # the clients that those sends close
        self.joined: Member | None = None  # the client that it lets in
        self.expires: float | None = None  # of the receipt that it stores
        self.destroys = False
        self._keys: list[tuple[int, str, str | None]] = []  # a place in `statements`, a key, and its job's kind if any
        self._latest: dict[str, str | None] = {}  # the last of those for each key, in the order of their use
        self._size, self._spool = 0, None

    def apply(self, run: Callable[..., list[Any]], name: str) -> None:
        for sql, params in self.statements:
            run(sql, name, *([each() if callable(each) else each for each in params] if self._spool else params))

    def _add(self, sql: str, *params: Any) -> None:
        self.statements.append((sql, params))

    def _spooled(self, text: str) -> str | Callable[[], str]:
        """Gives the text, or past a few megabytes in one step a function that reads it back from a temporary file."""
        self._size += len(text)
        if self._size < 2**23:
            return text
        with disk_errors(self._store.folder.path):
            spool = self._spool = self._spool or tempfile.TemporaryFile(dir=self._store.folder.path)
            size, start = len(text), spool.tell()
            spool.write(text.encode())
            spool.flush()
        return lambda: os.pread(spool.fileno(), size, start).decode()

    def mark(self) -> tuple[int, int, int]:
        return len(self.statements), len(self.sends), len(self.closed)

    def undo_to(self, mark: tuple[int, int, int]) -> None:
        """Takes back all that came after a mark. A task that is left over does no harm."""
        count = mark[0]
        del self.statements[count:], self.sends[mark[1] :], self.closed[mark[2] :]
        if self._keys and self._keys[-1][0] >= count:
            uses, self._keys, self._latest = self._keys, [], {}
            for use in [use for use in uses if use[0] < count]:
                self._note_key(*use)

    # Jobs

    def _new_seq(self, follows: Job | None = None) -> int:
        """The number of a new job. Its cause is the job that it `follows`, or else the running step."""
        seq = next(self._store.serial)
        if self.on_job:
            self.on_job(seq, follows)
        return seq

    def _note_key(self, place: int, key: str, kind: str | None) -> None:
        self._keys.append((place, key, kind))
        self._latest.pop(key, None)
        self._latest[key] = kind

    def _stored_keys(self, name: str, where: str, *params: Any) -> dict[str, str]:
        sql = f"SELECT seq, key, kind FROM jobs INDEXED BY jobs_by_key WHERE object = ? AND key NOT NULL AND {where}"
        return {key: kind for _, key, kind in sorted(self._store.run(sql, name, *params)) if key not in self._latest}

    def keys(self, name: str) -> list[str]:
        """The keys of the delayed messages and operations, oldest first."""
        return [*self._stored_keys(name, "kind IN ('message', 'operation')"), *filter(self._latest.get, self._latest)]

    def free(self, name: str, key: str, action: str) -> bool:
        """Drops the delayed message under a key, and says whether there was one."""
        stored = self._stored_keys(name, "kind IN ('message', 'operation') AND key = ?", key)
        kind = stored.get(key) or self._latest.get(key)
        if kind == "operation":
            raise _dropping_operation(action, key)
        if kind:
            self._note_key(len(self.statements), key, None)
            self._add("DELETE FROM jobs WHERE (object, kind, key) = (?1, 'message', ?2)", key)
        return bool(kind)

    def refuse_dropping_operation(self, name: str, action: str) -> None:
        for key, kind in (self._stored_keys(name, "kind = 'operation'") | self._latest).items():
            if kind == "operation":
                raise _dropping_operation(action, key)

    def add(self, job: Job, encode: Callable[[Any], str] = dumps, follows: Job | None = None) -> None:
        """Stores a job of this object's, in place of any that has its place or its key. `encode` may limit its size."""
        body = encode(job.body)
        if job.key is not None:
            self._note_key(len(self.statements), job.key, job.kind)
        seq = job.seq or self._new_seq(follows)
        sql = "REPLACE INTO jobs VALUES (?2, ?1, ?3, ?4, ?5, ?6, iif(?7, ?1, NULL), ?8, ?9, ?10, ?11)"
        self._add(sql, seq, job.queue, job.kind, job.due, job.key, bool(job.sender), *job[7:10], self._spooled(body))
        if job.kind == "operation" and job.seq is None:
            self.tasks.append(Task("operation", seq))

    def set_timer(self, key: str | None, due: float, body: AnyDict, cause: str | None = None) -> None:
        self._add(SET_TIMER, self._new_seq(), key, due, cause, self._spooled(encode_value(body)))

    def cancel_timer(self, key: str | None) -> None:
        self._add(CANCEL_TIMER, key)

    def timers(self, name: str) -> list[AnyDict]:
        """The object's timers as this step has left them so far, soonest first."""
        timers = {job.key: job for job in select_jobs(self._store.run, TIMERS, name, -1)}
        for sql, params in self.statements:
            if sql is CANCEL_TIMER:
                timers.pop(params[0], None)
            elif sql is SET_TIMER:
                seq, key, due, _, body = params
                body = json.loads(body() if callable(body) else body)
                timers[key] = Job(seq, name, "own", "timer", due, key, body=body)
        return [job.timer_facts() for job in sorted(timers.values(), key=lambda job: (job.due, job.seq))]

    def remove(self, job: Job) -> None:
        """Drops a message or an operation."""
        if job.key is not None:
            self._note_key(len(self.statements), job.key, None)
        if job.seq is not None:
            self._add("DELETE FROM jobs WHERE seq = ?2", job.seq)

    def report(self, operation: Job, role: Literal["then", "failed"], *first: Any, **lead: Any) -> None:
        """Leaves the object a message for the `then` or `failed` of an operation, if it has one."""
        if method := operation.body[role]:
            body = {"method": method, "args": [*first, *operation.body["args"]], **lead}
            self.add(Job(None, "", "own", "message", AT_ONCE, body=body), follows=operation)

    def send(self, receiver: str, reply_to: str | None, body: AnyDict) -> None:
        sql = f"""INSERT INTO jobs (seq, object, queue, kind, due, sender, reply_to, body)
            VALUES (?2, current_name(?3), 'inbox', 'message', {AT_ONCE}, ?1, ?4, ?5)"""
        self._add(sql, self._new_seq(), receiver, reply_to, self._spooled(encode_value(body)))
        self.tasks.append(Task("inbox", receiver))

    def forward(self, job: Job) -> None:
        """Moves a delayed message that is due to the end of its receiver's inbox."""
        moved = f"(?2, current_name(receiver), 'inbox', {AT_ONCE}, NULL, NULL, NULL)"
        sql = f"UPDATE jobs SET (seq, object, queue, due, key, receiver, cause) = {moved} WHERE seq = ?3"
        self._add(sql, self._new_seq(job), job.seq)
        self.tasks.append(Task("inbox", job.receiver))

    def put_first(self, job: Job, time: float) -> None:
        """Keeps the job that the object is suspended on, ahead of all its others."""
        if job.kind == "timer":
            sql = "UPDATE jobs SET due = ?2, body = ?4 WHERE seq = ?3"
            self._add(sql, FIRST, job.seq, dumps({"due": min(job.due, time)} | job.body))
        elif job.seq is None:
            self.add(job._replace(due=FIRST))
        else:
            self._add("UPDATE jobs SET queue = 'own', due = ?2, key = NULL WHERE seq = ?3", FIRST, job.seq)

    def reply(self, job: Job, reply: AnyDict, time: float) -> None:
        """Stores a message's reply: as a receipt for `melee.send`, and otherwise as a message to its `then`."""
        if "receipt" in job.body:
            self.expires = None if job.body["keep"] is None else time + job.body["keep"]
            self._add("DELETE FROM receipts WHERE object = ?1 AND expires <= ?2", time)
            row = job.body["receipt"], job.body["fingerprint"], self.expires, encode_value(reply)
            self._add("REPLACE INTO receipts VALUES (?1, ?2, ?3, ?4, ?5)", *row)
        elif job.reply_to:
            # It is made from the message's row, since the sender may have been destroyed or renamed meanwhile.
            sql = f"""INSERT INTO jobs (seq, object, queue, kind, due, body)
                SELECT ?2, sender, iif(sender = object, 'own', 'inbox'), 'message', {AT_ONCE}, ?3
                FROM jobs WHERE seq = ?4 AND reply_to NOT NULL"""
            body = encode_value({"method": job.reply_to, "args": [], "reply": reply, "ready": round(time, 3)})
            self.statements.insert(0, (sql, (self._new_seq(job), body, job.seq)))  # before that row is deleted
            if job.is_inbound:
                self.tasks.append(Task("inbox", job.sender))

    def publish(self, topic: str, value: str, time: float) -> None:
        self._add("INSERT INTO log VALUES (NULL, ?2, ?1, ?3, ?4)", topic, time, self._spooled(value))
        self.tasks.append(Task("topic", topic))

    def close(self, stream: Stream, how: Close) -> None:
        self.sends.append(([stream], how))
        self.closed.append(stream)

    # The object's row

    def create(self, number: int, page_size: int, time: float) -> None:
        sql = "INSERT INTO objects (number, name, class, created_at, page_size)"
        self._add(f"{sql} VALUES (?2, ?1, substr(?1, 1, instr(?1, '/') - 1), ?3, ?4)", number, time, page_size)
        self.columns["number"] = number

    def update(self, **columns: str | None) -> None:
        settings = ", ".join(f"{column} = ?{place}" for place, column in enumerate(columns, 2))
        self._add(f"UPDATE objects SET {settings} WHERE name = ?1", *columns.values())
        self.columns |= columns

    def destroy(self) -> None:
        """Deletes the object. Its receipts stay, and so do its messages to others, though no reply will reach it."""
        for sql in forget_objects("name = ?1", "object = ?1"):
            self._add(sql)
        self._add("INSERT OR IGNORE INTO moves VALUES (file_of(?1), NULL)")  # even one that the store does not know
        self._add("UPDATE jobs SET key = NULL, reply_to = NULL WHERE object = ?1 AND receiver NOT NULL")
        self._add("UPDATE jobs SET reply_to = NULL WHERE sender = ?1 AND sender <> object")
        self.columns, self.destroys = {"number": None, "suspension": None, "projection": None, "shape": ""}, True
