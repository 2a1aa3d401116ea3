"""`melee.watch`: a method's results as they change, in the host, in a connected process and in a sandbox."""

import asyncio
import os
import runpy
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import trio
from support import up_to, wait_for

import melee
from embedding.programs import opened

APP = """
    import melee

    class Board(melee.Durable):
        def put(self, key, value):
            self.storage.put(key, value)

        def end(self):
            self.destroy()

        def show(self, key="a"):
            if (value := self.storage.get(key)) == "broken":
                raise ValueError("It cannot be shown.")
            return value

    app = melee.App(classes=[Board])
"""


def load(project):
    return SimpleNamespace(**runpy.run_path(str(project.write("app.py", APP))))


@pytest.fixture(scope="module")
def beside_worker(module_project):
    module = load(module_project)
    module_project.start("worker")
    return module


@pytest.fixture(params=["hosting", "connected"])
def here(request, project):
    """The app's module, with the app open. `board` is an object that no other test has used."""
    module = load(project) if request.param == "hosting" else request.getfixturevalue("beside_worker")
    module.board = module.Board.get(request.node.name)
    with module.app.open():
        yield module


@pytest.fixture
def soon():
    """Runs a function on another thread, so that a wait which never ends fails the test."""
    threads = ThreadPoolExecutor()
    yield threads.submit
    threads.shutdown(wait=False)


def test_it_gives_the_result_at_once_and_then_only_its_changes(here):
    results = melee.watch(here.board.show, "b")
    assert next(results) is None
    for value in ["one", {"two": [2]}, "é\n" * 200_000, None]:
        here.board.put("a", str(value))
        here.board.put("b", value)
        assert next(results) == value
        here.board.put("b", value)


def test_a_slow_reader_skips_to_the_latest_result_and_never_goes_back(here):
    slow, quick = melee.watch(here.board.show), melee.watch(here.board.show)
    assert next(slow) is next(quick) is None
    for value in range(30):
        here.board.put("a", value)
        assert next(quick) == value
    seen = up_to(29, slow)
    assert len(seen) < 29 and seen == sorted(seen)


def test_a_first_failure_is_raised_and_a_later_one_is_passed_over(here):
    here.board.put("a", "broken")
    with pytest.raises(melee.RemoteError, match="cannot be shown"):
        next(melee.watch(here.board.show))
    here.board.put("a", 1)
    assert next(results := melee.watch(here.board.show)) == 1
    here.board.put("a", "broken")
    with pytest.raises(melee.RemoteError, match="cannot be shown"):
        next(melee.watch(here.board.show))
    here.board.put("a", 2)
    assert next(results) == 2


def test_it_refuses_what_is_no_method_of_a_handle_and_an_object_that_is_not_there(here):
    with pytest.raises(TypeError, match="melee.watch takes a method of a handle"):
        melee.watch(here.Board.show)
    with pytest.raises(TypeError):
        melee.watch(here.board.show, "a", "one too many")
    with pytest.raises(melee.NotFound):
        next(melee.watch(here.Board.get("absent", create=False).show))


@pytest.mark.parametrize("closed", ["the object", "the watch", "the app"])
def test_a_reader_that_is_waiting_comes_to_the_end(here, soon, closed):
    assert next(results := melee.watch(here.board.show)) is None
    rest = soon(list, results)
    wait_for(rest.running)
    {"the object": here.board.end, "the watch": results.close, "the app": here.app.close}[closed]()
    assert rest.result(15) == []


def test_it_goes_on_through_a_restore_and_gives_the_restored_result(here, soon, tmp_path):
    here.board.put("a", "kept")
    here.app.operator.backup(tmp_path / "backup")
    here.board.put("a", "undone")
    assert next(results := melee.watch(here.board.show)) == "undone"
    following = soon(next, results)
    here.app.operator.restore(tmp_path / "backup")
    assert following.result(15) == "kept"
    here.board.put("a", "new")
    assert soon(next, results).result(15) == "new"


def test_dropping_it_leaves_no_thread_or_descriptor(beside_worker):
    with beside_worker.app.connect():
        threads, descriptors = set(threading.enumerate()), len(os.listdir("/dev/fd"))
        for _ in range(5):
            assert next(melee.watch(beside_worker.Board.get("dropped").show)) is None
        wait_for(lambda: set(threading.enumerate()) <= threads and len(os.listdir("/dev/fd")) <= descriptors)


@pytest.mark.parametrize("run", [trio.run, lambda main: asyncio.run(main())], ids=["trio", "asyncio"])
def test_it_is_an_async_iterator(here, run):
    async def main():
        seen = []
        async for value in melee.watch(here.board.show):
            seen.append(value)
            await (melee.call(here.board.end) if value == 2 else melee.call(here.board.put, "a", len(seen)))
        return seen

    assert run(main) == [None, 1, 2]


def test_a_wait_that_is_cancelled_loses_nothing(here):
    async def main():
        assert await anext(results := melee.watch(here.board.show)) is None
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(results), 0.01)
        await melee.call(here.board.put, "a", 1)
        return await anext(results)

    assert asyncio.run(main()) == 1


def test_in_a_sandbox_it_gives_each_change_and_refuses_to_wait_for_ever(project):
    module = load(project)
    with module.app.sandbox():
        assert next(results := melee.watch((board := module.Board.get("b")).show)) is None
        board.put("a", 1)
        assert next(results) == 1
        with pytest.raises(melee.Error, match="nothing runs in a sandbox"):
            next(results)


def test_it_goes_on_when_its_own_process_takes_over_and_when_that_yields(project, start):
    first, second = opened(start(), start())
    second("(results := melee.watch(counter.value), own := melee.watch(counter.value))")
    assert second("next(results)") == 0
    first.kill()
    assert second("[counter.add(), next(results), next(own)]") == [1, 1, 1]
    project.write("db/objects/counter/001_notes.sql", "CREATE TABLE notes (text);")
    [third] = opened(start())
    assert third("[counter.host(), counter.add()]") == [third.pid, 2]
    assert second("[next(results), next(own)]") == [2, 2]


@pytest.mark.parametrize("parent", ["hosting", "connected"])
def test_a_forked_child_goes_on_with_one_that_its_parent_began_and_so_does_the_parent(start, parent):
    *_, program = opened(*(start() for _ in range(1 if parent == "hosting" else 2)))
    assert program("next(results := melee.watch(counter.value))") == 0
    child = "[__import__('signal').alarm(10), counter.add(), os._exit(next(results))]"
    assert program(f"os.waitstatus_to_exitcode(os.waitpid(os.fork() or {child}, 0)[1])") == 1
    assert program("next(results)") == 1


@pytest.mark.slow
def test_one_that_begins_while_its_process_takes_over_works(start):
    first, second = opened(start(), start())
    # A process loads Trio when it first hosts. This has a watch begin at that very moment.
    begin = "threads.submit(lambda: next(melee.watch(counter.value)))"
    hook = (
        f"lambda event, args: event == 'import' and args[0].startswith('trio') and not begun and begun.append({begin})"
    )
    second(f"(begun := []) or sys.addaudithook({hook})")
    first("app.close()")
    assert second("counter.host()") == second.pid
    assert second("begun[0].result(10)") == 0


@pytest.mark.slow
def test_it_outlasts_a_restart_of_the_worker(project, soon):
    module = load(project)
    board, worker = module.Board.get("b"), project.start("worker")
    with module.app.connect():
        assert next(results := melee.watch(board.show)) is None
        following = soon(next, results)
        worker.kill()
        project.start("worker")
        board.put("a", 1)
        assert following.result(15) == 1
