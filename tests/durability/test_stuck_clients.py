"""Clients that are stuck, stall or vanish delay nobody and leave nothing half done."""

import contextlib
import socket
import struct
import sys

import pytest
from faults_app import (
    answer,
    call,
    connect,
    connections,
    posting,
    stuck_callers,
)
from support import wait_for

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it uses /proc")


def test_200_callers_stuck_on_one_object_delay_no_other_call_timer_or_command(served):
    server = served.start("serve")
    with stuck_callers(server, 200) as clients:
        wait_for(lambda: server.get("/arrived").json() == [200])
        call(server, "arm", "other")
        server.wait_for_output("timer Counter/other -> on_timer")
        assert call(server, "add", "other") == 2
        assert served.json("inspect", "Counter", "stuck")["suspension"] is None
        server.post("/release")
        assert {answer(client) for client in clients} == {(200, b"[%d]" % n) for n in range(1, 201)}


def test_200_stuck_callers_past_the_timeout_get_504_and_none_of_their_calls_happens(served):
    server = served.start("serve", "--timeout", "1.5")
    with stuck_callers(server, 200) as clients:
        assert {answer(client)[0] for client in clients} == {504}
    server.post("/release")
    assert call(server, "add", "stuck") == 1


HALF_REQUESTS = [
    b"POST /add/a HT",
    posting("/add/a")[:-2],
    posting("/add/a", "Content-Length: 10\r\n") + b"half",
    posting("/add/a", "Transfer-Encoding: chunked\r\n") + b"4\r\nhalf\r\n",
]


def reset(client):
    client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    client.close()


def test_clients_that_vanish_leave_nothing_half_done_or_open(served):
    server = served.start("serve")
    for leave in (reset, socket.socket.close):
        for request in HALF_REQUESTS:
            leave(connect(server, request))
        reader = connect(server, posting("/large/b"))
        assert reader.recv(100)
        leave(reader)
    with stuck_callers(server, 2) as (first, second):
        wait_for(lambda: server.get("/arrived").json() == [4])
        reset(first), second.close()
    server.post("/release")
    wait_for(lambda: connections(server) == 0)
    assert (call(server, "value", "a"), call(server, "value", "stuck")) == (0, 2)
    assert server.stop() == 0
    assert "Traceback" not in server.output


@pytest.mark.slow
def test_clients_that_stall_are_dropped_and_delay_nobody(served):
    server = served.start("serve", "--timeout", "1.5")
    with contextlib.ExitStack() as stack:
        requests = [b"", posting("/large/b"), posting("/add/a")[:-2] + b"X-Slow: ", *HALF_REQUESTS]
        silent, _deaf, dripping, *halves = (stack.enter_context(connect(server, request)) for request in requests)
        assert call(server, "add", "other") == 1

        def drip():
            with contextlib.suppress(OSError):
                dripping.send(b"x")
            return connections(server) == 0

        wait_for(drip)
        assert [answer(client)[0] for client in halves] == [408] * len(halves)
        assert silent.recv(100) == b""
    assert call(server, "value", "a") == 0
    assert "Traceback" not in server.output
