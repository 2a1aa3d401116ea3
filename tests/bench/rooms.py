"""The comparison's workloads over WebSockets, in rooms that store each message and broadcast it."""

import contextlib
import itertools
import json
import socket
import time

import harness
from harness import expect, output

HANDSHAKE = (
    "GET /room/{} HTTP/1.1\r\nHost: 127.0.0.1:{}\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n"
    "Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: dGhlIHNhbXBsZSBub25jZQ==\r\n\r\n"
)
HELLO, PONG = b"\x81\x85\0\0\0\0hello", b"\x8a\x80\0\0\0\0"  # frames, with a mask that changes nothing


def read_through(client, ending):
    data = b""
    while ending not in data:
        data += (more := client.recv(4096))
        expect(more, f"a client was dropped after {data!r}")
    return data


def join(server, room, stack):
    """A socket that has finished its handshake, and that closes with the stack."""
    client = stack.enter_context(socket.create_connection(("127.0.0.1", server.port), timeout=60))
    client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    client.sendall(HANDSHAKE.format(room, server.port).encode())
    head = read_through(client, b"\r\n\r\n")
    expect(head.startswith(b"HTTP/1.1 101"), f"a client was refused: {head[:200]!r}")
    return client


def chat(server, room, seconds, talkers, clients):
    """Gives the messages a second that reached every client, and the p99 of their way back to the talker."""
    with contextlib.ExitStack() as stack:
        descriptors = [join(server, room, stack).fileno() for _ in range(clients)]
        words = map(str, (seconds, talkers, *descriptors))
        summary = json.loads(output(harness.compiled("chat.c"), *words, pass_fds=descriptors))
    stored = int(server.ask("GET", f"/posts/{room}"))
    expect(stored == summary["messages"], f"{summary['messages']} messages were sent, and {stored} stored")
    expect(summary["busy"] < 0.8, f"the load took {summary['busy']:.0%} of a core, so it may have been the limit")
    harness.progress(f"    the load took {summary['busy']:.0%} of a core")
    return stored / summary["seconds"], summary["p99"]


def talk(server, options, *, talkers, clients):
    chat(server, "warm", options.warm, talkers, clients)
    for room in itertools.count():
        yield chat(server, room, options.seconds, talkers, clients)


def idle(server, options):
    while True:
        with contextlib.ExitStack() as stack:
            rooms, pinged = [], time.monotonic()
            for room in range(options.scaled(1000)):
                rooms.append([join(server, room, stack) for _ in range(10)])
                if time.monotonic() > pinged + 10:  # a server may drop a client that gives no sign of life
                    pinged = time.monotonic()
                    for client in itertools.chain(*rooms):
                        client.sendall(PONG)
            resident = server.resident()
            for clients in rooms:  # all must still be there
                clients[0].sendall(HELLO)
            for client in itertools.chain(*rooms):
                read_through(client, b'"hello"}')
        yield resident, None
        server.stop()  # so that the next round does not count the rooms that this check has woken
        server.start()
