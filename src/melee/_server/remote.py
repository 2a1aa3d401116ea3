"""Stands in for a worker that is in another process. It is the client's end of the RPC in rpc_protocol.py.

A call that may have run is never sent again.
"""

from __future__ import annotations

import contextlib
import functools
import json
import math
import threading
import time
from collections.abc import Mapping
from typing import NamedTuple, cast

from .._base import Json, Outage, encode_value, loads, python_clocks, socket, system
from .._objects import Program, ProgramHost
from .._operator import is_timed_call
from .._storage import AppDatabase, Folder, OwnerFacts, describe_owner
from .._turns import Close, Outgoing, QueryAnswer, Question, SentMessage, StoredReply, Stream, unregister_host
from .._web import ClientExchange
from .rpc_protocol import GOODBYE, RPC_PATH, SWITCHED, RpcAnswer, error_from, receive_lines, shut_socket

HANDOVER_SECONDS = 10.0  # that a call waits while there is no host
_MOST_IDLE = 64  # connections that are kept for later calls


class _Connection(NamedTuple):
    sock: socket.socket
    timeout: float  # of the host's requests, which it announced


class Remote(ProgramHost):
    """Stands in for the worker that owns a data folder. A thread owns what it has popped from `_idle`."""

    def __init__(self, folder: Folder, program: Program) -> None:
        super().__init__(lambda: python_clocks.real_time() + self._ahead())
        self.folder = folder
        self.program = program
        self._announced: tuple[object, float] = (None, 0.0)  # the lock file as last seen, and how far ahead it said
        self.app_db = AppDatabase(self, folder)
        owner = folder.owner() or {}
        # This process may migrate app.db, unless `melee dev` is serving: that holds drafts back, and backs up first.
        if owner.get("role") != "melee dev" or "port" not in owner:
            self.app_db.schema = program.schema
        self.expects_host = False  # whether a call waits if there is no host, since another is likely to take over
        self._idle: list[_Connection] = []
        self._watching: set[socket.socket] = set()  # any thread adds and discards, so it is copied to be iterated
        self._room = self._room_for_calls()

    @staticmethod
    def _room_for_calls() -> threading.Semaphore:
        """Each call under way takes a descriptor at both ends, so further callers wait."""
        return threading.Semaphore(system.descriptor_limit() // 4)

    def _ahead(self) -> float:
        """How far `melee dev` has moved its clock."""
        text = self.folder.announcement()
        if text != self._announced[0]:
            with contextlib.suppress(ValueError):  # it is being written
                self._announced = text, json.loads(text.strip() or "{}").get("ahead", 0.0)
        return self._announced[1]

    def is_off_real_time(self) -> bool:
        return bool(self._ahead())

    def call(self, name: str, method: str, args: list[Json], create: bool) -> Json:
        class_name, _, id = name.partition("/")
        return self.ask("call", {"cls": class_name, "id": id, "method": method, "args": args, "create": create})

    def send(self, name: str, message: SentMessage) -> StoredReply:
        class_name, _, id = name.partition("/")
        return cast(StoredReply, self.ask("send", {"cls": class_name, "id": id, "message": message}))

    def query(self, class_name: str, question: Question) -> QueryAnswer:
        return cast(QueryAnswer, self.ask("query", {"cls": class_name, "question": question}))

    def ask(self, name: str, arguments: Mapping[str, object], *, waits: bool = True) -> Json:
        with self._room:
            connection, answer, rest = self._exchange(name, arguments, waits)
            # A connection is not reused after an outage, since the host's thread for it may be stuck.
            if rest or answer.get("error") == "Outage" or len(self._idle) >= _MOST_IDLE or self.closed:
                connection.sock.close()
            else:
                self._idle.append(connection)
        if "error" in answer:
            raise error_from(answer)
        return answer["result"]

    def _exchange(
        self, name: str, arguments: Mapping[str, object], waits: bool
    ) -> tuple[_Connection, RpcAnswer, bytes]:
        """Asks until a host takes the question. Gives the connection, the answer, and the bytes that came after it."""
        question = f"{encode_value([name, arguments])}\n".encode()
        started = time.monotonic()
        while True:
            connection = self._connection(started, waits)
            sock = connection.sock
            received = GOODBYE  # a question that was not sent whole cannot have run, so it is safe to ask again
            try:
                timeout = connection.timeout + 10 if is_timed_call(name) else None
                if sock.gettimeout() != timeout:
                    sock.settimeout(timeout)
                with contextlib.suppress(OSError):
                    sock.sendall(question)
                    received = b""
                    received = receive_lines(sock)
            except BaseException:
                sock.close()
                raise
            if received and received != GOODBYE:
                answer, _, rest = received.partition(b"\n")
                return connection, loads(answer.decode())[0], rest
            sock.close()
            if not received:
                problem = "The worker went away before it answered. The call may or may not have run."
                raise Outage("WorkerError", problem)

    def _connection(self, started: float, waits: bool) -> _Connection:
        """A kept connection that is still good, or else a new one to whoever hosts the objects now, or next."""
        while True:
            try:
                kept = self._idle.pop()
            except IndexError:
                return self._connect(started, waits)
            if not system.is_readable(kept.sock):
                return kept
            kept.sock.close()  # an idle connection is readable only if its host has closed it

    def _connect(self, started: float, waits: bool) -> _Connection:
        last_seen = time.monotonic() if self.expects_host else -math.inf
        while not self.closed:
            problem = self._why_no_host()
            if owner := self.folder.owner():
                last_seen = time.monotonic()
                problem = f"{describe_owner(owner)} owns the data, and takes no calls."
                with contextlib.suppress(OSError):  # it is starting or stopping
                    if "port" in owner:
                        return _Connection(self._dial(owner), owner["timeout"])
            if not waits or time.monotonic() > min(last_seen + HANDOVER_SECONDS, started + 3 * HANDOVER_SECONDS):
                raise Outage("WorkerError", problem)
            time.sleep(0.01)
        raise Outage("WorkerError", self.closed)

    def _why_no_host(self) -> str:
        return f"No worker owns {self.folder.path}. Start one with `melee worker`."

    def _dial(self, owner: OwnerFacts) -> socket.socket:
        headers = {"Host": "localhost", "Connection": "upgrade", "Upgrade": "melee-calls"}
        request = ClientExchange("GET", RPC_PATH, headers | {"Authorization": f"Bearer {owner['token']}"}, b"").sent
        with contextlib.ExitStack() as undo:
            sock = undo.enter_context(socket.create_connection((owner["host"], owner["port"]), 10))
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            sock.sendall(request)
            reply = sock.recv(2**16)
            if reply.startswith(b"HTTP/1.1 404"):
                raise Outage("WorkerError", f"{describe_owner(owner)} runs an earlier melee. Restart it.")
            if reply != SWITCHED:
                raise ConnectionRefusedError
            undo.pop_all()
        self.expects_host = self.folder.last_host()["is_embedded"]
        return sock

    def subscribe(self, viewer: Stream, name: str, method: str, args: list[Json], create: bool) -> None:
        """Each watch has a connection of its own, and a thread that reads it."""
        arguments = {"name": name, "method": method, "args": args, "create": create}
        (sock, _), answer, rest = self._exchange("watch", arguments, waits=True)
        if "error" in answer:
            sock.close()
            raise error_from(answer)
        sock.settimeout(None)
        self._watching.add(sock)
        viewer.when_closed(functools.partial(shut_socket, sock, socket.SHUT_RDWR))
        threading.Thread(target=self._follow, args=(sock, viewer, rest), name="melee watch", daemon=True).start()

    def _follow(self, sock: socket.socket, viewer: Stream, already_received: bytes) -> None:
        with sock, contextlib.suppress(OSError):
            received = already_received or receive_lines(sock)
            while received:
                for result, close in filter(None, map(json.loads, received.splitlines())):
                    news: list[Outgoing | Close] = [Outgoing(result)] if result else []
                    if close:
                        news.append(Close(*close))
                    viewer.deliver(news)
                received = receive_lines(sock)
        self._watching.discard(sock)
        viewer.deliver([Close(1001)])

    def close(self) -> None:
        unregister_host(self)
        self.closed = "The app has been closed."
        for sock in self._watching.copy():
            shut_socket(sock, socket.SHUT_RDWR)
        self._hang_up()
        self.app_db.close()

    def _hang_up(self) -> None:
        idle, self._idle = self._idle, []
        for connection in idle:
            connection.sock.close()

    def mend_interrupt(self) -> None:
        super().mend_interrupt()
        self.app_db.mend_interrupt()

    def forked(self) -> None:
        while self._watching:
            self._watching.pop().close()
        self._room = self._room_for_calls()
        self._hang_up()
        self.app_db.forked()
