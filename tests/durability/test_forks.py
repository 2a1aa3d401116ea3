"""A process that is forked inside a step gets nothing of its parent's: not its data, its port or its client."""

import os
import signal
import sys

import pytest
from faults_app import call

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it forks a process that has threads")


def test_a_child_forked_in_a_step_keeps_neither_the_data_nor_the_port_from_the_next_server(served):
    server = served.start("serve")
    child = call(server, "fork", "a")
    try:
        assert call(server, "add", "a") == 2
        server.process.kill()
        server.process.wait()
        successor = served.start("serve", "--port", str(server.port))
        assert call(successor, "add", "a") == 3
    finally:
        os.kill(child, signal.SIGKILL)
    successor.kill()
    assert served.json("call", "Counter", "a", "value") == 3


def test_a_child_forked_in_a_step_is_refused_that_steps_storage(served):
    server = served.start("serve")
    assert call(server, "share", "a") == 1
    server.wait_for_output("is a fork")
    assert call(server, "add", "a") == 2


def test_a_child_that_leaves_its_step_ends_without_answering_the_parents_client(served):
    server = served.start("serve")
    assert call(server, "split", "a") == 1
    assert call(server, "add", "a") == 2


def test_a_child_forked_while_another_thread_holds_the_lock_on_all_turns_can_take_turns(project):
    """Several modules take that lock, so it must be free in each of them."""
    script = """
        import os, signal, threading
        import melee
        from internals import internals, namespaces

        class Counter(melee.Durable):
            def add(self):
                return self.storage.put("count", self.storage.get("count", 0) + 1)

        holder = threading.Thread(target=internals.waits_lock.acquire)
        holder.start()
        holder.join()
        if os.fork() == 0:
            signal.alarm(20)
            print(len({id(each["waits_lock"]) for each in namespaces() if "waits_lock" in each}), flush=True)
            with melee.App(classes=[Counter]).sandbox(patch_time=False):
                print(Counter.get("a").add(), flush=True)
            os._exit(0)
        os.wait()
    """
    assert project.run(sys.executable, project.write("script.py", script)).stdout == "1\n1\n"
