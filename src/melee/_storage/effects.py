"""What a step does beside writing to its own database: timers, messages, operations, entries and sends.

Nothing here changes the store before the step commits, so dropping the effects undoes them all.
"""

from __future__ import annotations

import math
import os
from collections.abc import Callable
from typing import IO, Any

from .._base import Defect, Json, dumps, encode_value, system, tempfile
from .._sqlite import Database, disk_errors
from .._turns import Close, Member, Send, StoredReply, Stream
from .jobs import AT_ONCE, FIRST, Job, JobRow, Message, Operation, OperationFailure, Timer
from .object_table import forget_objects
from .store_view import StoreView
from .tasks import Task

_SPOOL_FROM = 2**23  # characters of bodies and entries, past which a step keeps them in a temporary file
_SMALL_BODY = 1024  # characters, up to which a loaded object may keep its next timer
_SET_TIMER = """REPLACE INTO jobs (seq, object, queue, kind, key, due, cause, body)
    VALUES (?2, ?1, 'own', 'timer', ?3, ?4, ?5, ?6)"""
_CANCEL_TIMER = "DELETE FROM jobs WHERE (object, kind, key) = (?1, 'timer', ?2)"
_PUT_MESSAGE = "REPLACE INTO jobs VALUES (?2, ?1, 'own', 'message', ?3, ?4, iif(?5, ?1, NULL), ?6, ?7, ?8, ?9)"
_PUT_OPERATION = """REPLACE INTO jobs (seq, object, queue, kind, due, key, cause, body)
    VALUES (?2, ?1, 'operation', 'operation', ?3, ?4, ?5, ?6)"""
# A key of the outbox is held by an operation, which is known by its name, or by a message.
_A_MESSAGE = "a message"
_HOLDER = f"iif(kind = 'message', '{_A_MESSAGE}', body ->> 'operation')"
_IN_OUTBOX = "kind IN ('message', 'operation')"


def _dropping_operation(action: str, key: str, operation: str) -> Defect:
    return Defect(
        f"{action} would drop the operation under {key!r} before its completion. "
        "Wait for its `then`; self.outbox.pending() says what is under way. "
        f"Or mark {operation} with @operation(cancellable=True)."
    )


class Effects:
    """What a step does beside writing to its database, as statements that its commit runs in the store.

    In each, ?1 is the object's name. That is bound at the commit, since its class may be renamed meanwhile.
    """

    def __init__(self, store: StoreView, on_job: Callable[[int, Job | None], None]) -> None:
        self._store = store
        self._on_job = on_job  # hears of each new job's number, and of the job that it follows
        self._spool: IO[bytes] | None = None
        self.clear()

    def clear(self) -> None:
        if self._spool:
            self._spool.close()
        self.statements: list[tuple[str, tuple[Any, ...]]] = []
        self.columns: dict[str, str | int | None] = {}  # of the object's row, as the commit leaves them
        self.tasks: list[Task] = []  # that are due once it has committed
        self.sends: list[Send] = []  # to its clients. These go to `Broadcaster`, and are not stored
        self.closed: list[Stream] = []  # the clients that those sends close
        self.joined: Member | None = None  # the client that it lets in
        self.expires: float | None = None  # of the receipt that it stores
        self.first_serial = math.inf  # the lowest number of a job or an object that it adds
        self.timer: Timer | None = None  # the last that it sets, with its number, if that is small
        self.destroys = False
        self.may_drop_operations = False  # if so, the running attempts are looked up after the commit
        self.may_change_own_queue = False  # if not, the commit need not ask when that queue is next due
        self._keys: list[tuple[int, str, str | None]] = []  # a place in `statements`, a key, and its holder if any
        self._latest: dict[str, str | None] = {}  # the last such holder for each key, in the order of the keys' use
        self._size = 0  # of the texts that have passed through `_spooled`
        self._spool = None

    def apply(self, db: Database, name: str) -> None:
        """Runs inside the store's transaction, on its connection."""
        run = db.run
        for sql, params in self.statements:
            if self._spool:
                run(sql, name, *[each() if callable(each) else each for each in params])
            else:
                run(sql, name, *params)

    def _add(self, sql: str, *params: object) -> None:
        self.statements.append((sql, params))
        self.may_change_own_queue = True

    def _add_elsewhere(self, sql: str, *params: object) -> None:
        """For a statement that leaves the own queue as it is."""
        self.statements.append((sql, params))

    def _spooled(self, text: str) -> str | Callable[[], str]:
        """Gives the text, or past a few megabytes in one step a function that reads it back from a temporary file."""
        self._size += len(text)
        if self._size < _SPOOL_FROM:
            return text
        with disk_errors(self._store.folder.path):
            spool = self._spool = self._spool or tempfile.TemporaryFile(dir=self._store.folder.path)
            size = len(text)
            start = os.fstat(spool.fileno()).st_size
            system.write_at(spool.fileno(), text.encode(), start)
        return lambda: system.read_at(spool.fileno(), size, start).decode()

    def mark(self) -> tuple[int, int, int]:
        return len(self.statements), len(self.sends), len(self.closed)

    def undo_to(self, mark: tuple[int, int, int]) -> None:
        """Takes back all that came after a mark. A task that is left over does no harm."""
        count, sends, closed = mark
        self.timer = None
        del self.statements[count:]
        del self.sends[sends:]
        del self.closed[closed:]
        if self._keys and self._keys[-1][0] >= count:
            uses, self._keys = self._keys, []
            self._latest = {}
            for use in [use for use in uses if use[0] < count]:
                self._note_key(*use)

    # Jobs

    def _new_seq(self, follows: Job | None = None) -> int:
        """The number of a new job. Its cause is the job that it `follows`, or else the running step."""
        seq = next(self._store.serial)
        if seq < self.first_serial:
            self.first_serial = seq
        self._on_job(seq, follows)
        return seq

    def _note_key(self, place: int, key: str, holder: str | None) -> None:
        self._keys.append((place, key, holder))
        self._latest.pop(key, None)
        self._latest[key] = holder

    def _stored_keys(self, column: str, name: str, where: str, *params: object) -> dict[str, str]:
        """A column for each stored key that this step has not used."""
        sql = (
            f"SELECT seq, key, {column} FROM jobs INDEXED BY jobs_by_key WHERE object = ? AND key NOT NULL AND {where}"
        )
        return {key: value for _, key, value in sorted(self._store.run(sql, name, *params)) if key not in self._latest}

    def keys(self, name: str) -> list[str]:
        """The keys of the outbox that are held, oldest first."""
        return [*self._stored_keys("kind", name, _IN_OUTBOX), *filter(self._latest.get, self._latest)]

    def free(self, name: str, key: str, action: str, is_cancellable: Callable[[str], bool]) -> str | None:
        """Drops the message or the operation under a key, if there is one, and gives its kind."""
        stored = self._stored_keys(_HOLDER, name, f"{_IN_OUTBOX} AND key = ?", key)
        holder = stored.get(key) or self._latest.get(key)
        if holder is None:
            return None
        kind = "message" if holder == _A_MESSAGE else "operation"
        if kind == "operation":
            if not is_cancellable(holder):
                raise _dropping_operation(action, key, holder)
            self.may_drop_operations = True
        self._note_key(len(self.statements), key, None)
        self._add("DELETE FROM jobs WHERE (object, kind, key) = (?1, ?3, ?2)", key, kind)
        return kind

    def refuse_dropping_operation(self, name: str, action: str, is_cancellable: Callable[[str], bool]) -> None:
        for key, holder in (self._stored_keys(_HOLDER, name, "kind = 'operation'") | self._latest).items():
            if holder and holder != _A_MESSAGE and not is_cancellable(holder):
                raise _dropping_operation(action, key, holder)

    # Each of the next three stores a job of this object's, in place of any that has its number or its key. What users
    # have just made is `is_new`, and must keep to the limit on size.

    def put_timer(self, timer: Timer) -> None:
        body = encode_value(timer.body())
        seq = timer.seq or self._new_seq()
        self.timer = tuple.__new__(Timer, (seq, *timer[1:])) if len(body) < _SMALL_BODY else None
        self._add(_SET_TIMER, seq, timer.key, timer.due, timer.cause, self._spooled(body))

    def put_message(self, message: Message, *, is_new: bool = False, follows: Job | None = None) -> None:
        """Puts a message in the object's own queue."""
        body = encode_value(message.body()) if is_new else dumps(message.body())
        if message.key is not None:
            self._note_key(len(self.statements), message.key, _A_MESSAGE)
        seq = message.seq or self._new_seq(follows)
        columns = message.due, message.key, bool(message.sender), message.receiver, message.reply_to, message.cause
        self._add(_PUT_MESSAGE, seq, *columns, self._spooled(body))

    def put_operation(self, operation: Operation, *, is_new: bool = False) -> None:
        body = encode_value(operation.body()) if is_new else dumps(operation.body())
        self._note_key(len(self.statements), operation.key, operation.name)
        seq = operation.seq or self._new_seq()
        self._add_elsewhere(_PUT_OPERATION, seq, operation.due, operation.key, operation.cause, self._spooled(body))
        if is_new:
            self.tasks.append(Task("operation", seq))

    def cancel_timer(self, key: str) -> None:
        self._add(_CANCEL_TIMER, key)

    def timers(self, name: str) -> list[Timer]:
        """The object's timers as this step has left them so far, soonest first."""
        timers = {timer.key: timer for timer in self._store.jobs.timers(name)}
        for sql, params in self.statements:
            if sql is _CANCEL_TIMER:
                timers.pop(params[0], None)
            elif sql is _SET_TIMER:
                seq, key, due, cause, body = params
                text = body() if callable(body) else body
                timers[key] = Timer.from_row(JobRow(seq, name, "own", "timer", due, key, None, None, None, cause, text))
        return sorted(timers.values(), key=lambda timer: (timer.due, timer.seq))

    def remove(self, job: Message | Operation) -> None:
        if job.key is not None:
            self._note_key(len(self.statements), job.key, None)
        if job.seq is not None:
            add = self._add_elsewhere if isinstance(job, Message) and job.queue == "inbox" else self._add
            add("DELETE FROM jobs WHERE seq = ?2", job.seq)

    def report(
        self, operation: Operation, first: list[Json], failure: OperationFailure | None, *, keeps_key: bool
    ) -> None:
        """Turns an operation into a message for its `then`, or with a failure its `failed`, if it has that method.

        `first` has the result or the error's text, and is empty for UNKNOWN. A message with a key can be cancelled.
        """
        self.remove(operation)
        if method := operation.failed if failure else operation.then:
            args = [*first, *operation.args]
            key = operation.key if keeps_key else None
            message = Message(
                None, operation.object, "own", AT_ONCE, method, args, key, is_unknown=not first, failure=failure
            )
            self.put_message(message, follows=operation)

    def send(self, message: Message) -> None:
        """Puts a message at the end of another object's inbox."""
        sql = f"""INSERT INTO jobs (seq, object, queue, kind, due, sender, reply_to, body)
            VALUES (?2, current_name(?3), 'inbox', 'message', {AT_ONCE}, ?1, ?4, ?5)"""
        body = self._spooled(encode_value(message.body()))
        self._add_elsewhere(sql, self._new_seq(), message.object, message.reply_to, body)
        self.tasks.append(Task("inbox", message.object))

    def forward(self, message: Message) -> None:
        """Moves a delayed message that is due to the end of its receiver's inbox."""
        moved = f"(?2, current_name(receiver), 'inbox', {AT_ONCE}, NULL, NULL, NULL)"
        sql = f"UPDATE jobs SET (seq, object, queue, due, key, receiver, cause) = {moved} WHERE seq = ?3"
        self._add(sql, self._new_seq(message), message.seq)
        self.tasks.append(Task("inbox", message.receiver))

    def put_first(self, job: Timer | Message, time: float) -> None:
        """Keeps the job that the object is suspended on, ahead of all its others."""
        if isinstance(job, Timer):
            real_due = min(job.due, time) if job.real_due is None else job.real_due
            body = dumps(job._replace(real_due=real_due, set_for=job.scheduled_at).body())
            self._add("UPDATE jobs SET due = ?2, body = ?4 WHERE seq = ?3", FIRST, job.seq, body)
        elif job.seq is None:
            self.put_message(job._replace(due=FIRST))
        else:
            key = job.key if job.due <= AT_ONCE else None  # a delayed message is no longer that, and gives up its key
            self._add("UPDATE jobs SET queue = 'own', due = ?2, key = ?4 WHERE seq = ?3", FIRST, job.seq, key)

    def reply(self, message: Message, reply: StoredReply, time: float) -> None:
        """Stores a message's reply: as a receipt for `melee.send`, and otherwise as a message to its `then`."""
        if receipt := message.receipt:
            self.expires = None if receipt.keep is None else time + receipt.keep
            self._add("DELETE FROM receipts WHERE object = ?1 AND expires <= ?2", time)
            row = receipt.key, receipt.fingerprint, self.expires, encode_value(reply)
            self._add("REPLACE INTO receipts VALUES (?1, ?2, ?3, ?4, ?5)", *row)
        elif message.reply_to:
            # It is made from the message's row, since the sender may have been destroyed or renamed meanwhile.
            sql = f"""INSERT INTO jobs (seq, object, queue, kind, due, body)
                SELECT ?2, sender, iif(sender = object, 'own', 'inbox'), 'message', {AT_ONCE}, ?3
                FROM jobs WHERE seq = ?4 AND reply_to NOT NULL"""
            answer = Message(None, "", "inbox", AT_ONCE, message.reply_to, [], ready=round(time, 3), reply=reply)
            params = self._new_seq(message), encode_value(answer.body()), message.seq
            self.statements.insert(0, (sql, params))  # before that row is deleted
            self.may_change_own_queue = True
            if message.is_inbound:
                self.tasks.append(Task("inbox", message.sender))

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
        self.first_serial = min(self.first_serial, number)

    def update(self, **columns: str | None) -> None:
        settings = ", ".join(f"{column} = ?{place}" for place, column in enumerate(columns, 2))
        self._add(f"UPDATE objects SET {settings} WHERE name = ?1", *columns.values())
        self.columns |= columns

    def destroy(self) -> None:
        """Deletes the object. Its receipts stay, and so do its messages to others, though no reply will reach it."""
        for sql in forget_objects("name = ?1", "object = ?1"):
            self._add(sql)
        self._add("INSERT OR IGNORE INTO moves VALUES (file_of(?1), NULL)")  # even a file that the store does not know
        self._add("UPDATE jobs SET key = NULL, reply_to = NULL WHERE object = ?1 AND receiver NOT NULL")
        self._add("UPDATE jobs SET reply_to = NULL WHERE sender = ?1 AND sender <> object")
        self.columns = {"number": None, "suspension": None, "projection": None, "shape": ""}
        self.destroys = True
        self.may_drop_operations = True
