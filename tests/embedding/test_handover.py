"""Several processes call `app.open()` on one data folder: who hosts, and what happens to calls when that changes."""

import os
import signal
import subprocess
import sys
import urllib.request

import pytest
from support import is_listening, wait_for

from embedding.programs import OBJECTS, Failed, Program, opened

IMPATIENT = {"PATIENCE": "0.5"}  # for a process whose calls are to find no host


def edit(project, name="objects.py"):
    project.write(name, (project.root / name).read_text().replace('"old"', '"newer"'))


def wait_for_calls(program, count=20):
    goal = program("counter.value()") + count
    wait_for(lambda: program("counter.value()") >= goal)


def test_of_programs_that_open_at_once_one_hosts_and_each_takes_over_in_turn(start):
    programs = {program.pid: program for program in [start(), start(), start()]}
    for program in programs.values():
        program.begin("app.open() and counter.add()")
    assert sorted(program.result() for program in programs.values()) == [1, 2, 3]
    for end in (Program.kill, Program.exit, Program.exit):
        [host] = {program("counter.host()") for program in programs.values()}
        assert programs[host]("counter.value()") == 3
        end(programs.pop(host))


def test_a_call_that_the_host_died_during_is_not_repeated(project, start):
    first, second = opened(start(), start())
    second.begin("counter.hold()")
    wait_for((project.root / "held").exists)
    first.kill()
    (project.root / "released").touch()
    with pytest.raises(Failed, match="may or may not have run"):
        second.result()
    assert second("counter.value()") == 0
    assert (project.root / "held").read_text() == "x"


def test_a_process_that_makes_no_call_takes_over_and_commits_once_the_firing_that_was_cut_off(project, start):
    first, second = opened(start(), start())
    first("counter.arm(0)")
    wait_for((project.root / "held").exists)
    first.kill()
    (project.root / "released").touch()
    wait_for(lambda: (project.root / "held").read_text() == "xx")
    assert second("[counter.host(), counter.value()]") == [second.pid, 1]


def test_a_host_that_lacks_a_class_is_named_and_a_process_that_lacks_one_does_not_take_over(start):
    first, second = start(IMPATIENT), start()
    first("app.open()")
    with pytest.raises(Failed, match=rf"app\.open\(\) \(pid {first.pid}\), which has no class Extra"):
        second("larger.open()")
    with pytest.raises(Failed, match="No app is open"):
        second("counter.add()")
    first("app.close()")
    second("larger.open()")
    assert first("app.open() and counter.host()") == second.pid
    second.exit()
    with pytest.raises(Failed, match="does not take over, because it has no class Extra"):
        first("counter.add()")


@pytest.mark.slow
def test_a_host_whose_source_has_changed_ends_its_work_yields_and_comes_back_when_no_host_is_left(project, start):
    [old] = opened(start())
    old("(held := threads.submit(counter.hold))")
    wait_for((project.root / "held").exists)
    edit(project)
    (new := start()).begin("app.open() and [counter.host(), counter.version(), counter.value()]")
    wait_for(lambda: not is_listening(project.host_port()))
    (project.root / "released").touch()
    assert new.result() == [new.pid, "newer", 1]
    assert old("[held.result(), counter.host(), counter.version()]") == [1, new.pid, "newer"]
    new.exit()
    assert old("[counter.add(), counter.host(), counter.version()]") == [2, old.pid, "old"]


@pytest.mark.parametrize(
    ("name", "text", "yields"),
    [
        pytest.param("db/objects/counter/001_notes.sql", "CREATE TABLE notes (text);", True, id="a new migration"),
        pytest.param("later.py", "VALUE = 22", True, id="a module imported after the open", marks=pytest.mark.slow),
        pytest.param("objects.py", OBJECTS, False, id="a save that changes nothing", marks=pytest.mark.slow),
        pytest.param("unused.py", "VALUE = 2", False, id="a module that it never imported", marks=pytest.mark.slow),
    ],
)
def test_what_counts_as_a_change_of_source(project, start, name, text, yields):
    project.write("later.py", "VALUE = 1")
    first, second = start(), start()
    first("app.open() and __import__('later') and counter.add()")
    project.write(name, text)
    assert second("app.open() and counter.host()") == (second if yields else first).pid


@pytest.mark.slow
def test_a_new_file_in_lib_is_a_change_of_source(project, start):
    project.write("whole.py", "import melee\nfrom objects import Counter\napp = melee.App()")
    project.write("lib/first.py", "")
    first, second = start(), start()
    first("__import__('whole').app.open()")
    project.write("lib/added.py", "import melee\nclass Added(melee.Durable): pass")
    assert second("__import__('whole').app.open() and counter.host()") == second.pid


@pytest.mark.slow
def test_an_edit_between_the_import_and_the_open_is_a_change_of_source(project, start):
    assert (old := start())("VERSION") == "old"
    edit(project)
    old("app.open()")
    assert start()("app.open() and counter.version()") == "newer"


@pytest.mark.parametrize("how", ["yields", pytest.param("closes", marks=pytest.mark.slow)])
def test_no_call_fails_or_runs_twice_when_a_host_leaves_under_load(project, start, how):
    project.write("db/migrations/001_marks.sql", "CREATE TABLE marks (n);")
    first, second = opened(start(), start())
    send = "melee.send(counter.add, request_id=os.urandom(8).hex()).value"
    others = ["Counter.count()", "len(app.operator.objects())", "app.db.query('SELECT * FROM marks')"]
    loaded = [first, second] if how == "yields" else [second]
    for program in loaded:
        program.load("counter.add()", "counter.add()", send, *others)
    wait_for_calls(second)
    if how == "yields":
        edit(project)
        [successor] = opened(start())
    else:
        successor = first("app.close()") or second
    assert second("counter.host()") == successor.pid
    wait_for_calls(second)
    outcomes = [program.end_load() for program in loaded]
    assert [error for _, errors in outcomes for error in errors] == []
    counts = sorted(count for results, _ in outcomes for counts in results[:3] for count in counts)
    assert counts == list(range(1, second("counter.value()") + 1))


@pytest.mark.slow
def test_the_hosts_own_calls_wait_out_a_restore_as_those_of_a_connected_process_do(start):
    programs = first, second = opened(start(), start())
    first("counter.add() and app.operator.backup('saved')")
    for program in programs:
        program.load("counter.add()", "Counter.count()")
    wait_for_calls(second)
    second("app.operator.restore('saved')")
    wait_for_calls(second)
    assert [set(program.end_load()[1]) for program in programs] == [set(), set()]


@pytest.mark.slow
def test_a_host_that_yields_waits_for_a_reading_that_its_own_process_has_begun(project, start):
    project.write("db/migrations/001_marks.sql", "CREATE TABLE marks (n);")
    [old] = opened(start())
    old("counter.add()")
    readings = ["Counter.count()", "len(app.operator.objects())", "len(app.db.query('SELECT count(*) FROM marks'))"]
    dawdle = "sys.setprofile(lambda *event: time.sleep(0.002))"  # so that each reading takes longer than the stop
    old.load(*(f"[{dawdle}, {reading}, sys.setprofile(None)][1]" for reading in readings))
    edit(project)
    [new] = opened(start())
    assert old("counter.host()") == new.pid
    results, errors = old.end_load()
    assert (list(map(set, results)), errors) == ([{1}] * 3, [])


@pytest.mark.parametrize(
    "command", ["worker", pytest.param("serve", marks=pytest.mark.slow), pytest.param("dev", marks=pytest.mark.slow)]
)
def test_nobody_displaces_or_succeeds_a_server_of_melees_own(project, start, command):
    early, late = start(), start()
    server = project.start(command, "--app", "objects:app")
    assert early("app.open() and counter.host()") == server.process.pid
    project.write("db/objects/counter/001_notes.sql", "CREATE TABLE notes (text);")
    assert late("larger.open() and counter.host()") == server.process.pid
    server.stop()
    for program in (early, late):
        with pytest.raises(Failed, match="No worker owns"):
            program("time.sleep(0.15) or counter.host()")  # which is the time for three looks at the lock


@pytest.mark.slow
def test_a_host_that_yields_waits_no_longer_than_its_grace_and_the_firing_commits_once_under_the_new_code(
    project, start
):
    project.write(
        "objects.py", OBJECTS.replace('classes=[Counter], root="."', 'classes=[Counter], root=".", grace=0.2')
    )
    [old] = opened(start())
    old("counter.arm(0)")
    wait_for((project.root / "held").exists)
    edit(project)
    [new] = opened(start())
    wait_for(lambda: (project.root / "held").read_text() == "xx")
    (project.root / "released").touch()
    assert old("[counter.host(), counter.value()]") == [new.pid, 1]


@pytest.mark.slow
def test_several_newcomers_at_once_all_get_the_new_code_from_one_host(project, start):
    [old] = opened(start())
    old.load("counter.add()")
    edit(project)
    programs = {program.pid: program for program in [start(), start(), start()]}
    for program in programs.values():
        program.begin("app.open() and [counter.version(), counter.host()]")
    [(version, host)] = {tuple(program.result()) for program in programs.values()}
    assert (version, host in programs, old.end_load()[1]) == ("newer", True, [])


@pytest.mark.slow
def test_a_newcomer_whose_own_source_is_out_of_date_does_not_displace_the_host(project, start):
    first, second = start(), start()
    first("app.open()"), second("VERSION")
    edit(project)
    assert second("app.open() and counter.host()") == first.pid


@pytest.mark.slow
def test_a_new_app_in_a_connected_process_replaces_the_old_there_and_can_take_over(start):
    first, second = opened(start(), start())
    assert second("melee.App(classes=[Counter], root='.').open() and counter.host()") == first.pid
    assert second("app.close() or counter.add()") == 1
    first.exit()
    assert second("[counter.host(), counter.add()]") == [second.pid, 2]


@pytest.mark.slow
def test_a_process_that_stood_by_for_a_program_does_not_succeed_the_worker_that_came_after_it(project, start):
    first, second = start(), start(IMPATIENT)
    opened(first, second)
    os.kill(second.pid, signal.SIGSTOP)  # so that the worker is the next host
    first.exit()
    worker = project.start("worker", "--app", "objects:app")
    os.kill(second.pid, signal.SIGCONT)
    assert second("counter.host()") == worker.process.pid
    worker.stop()
    with pytest.raises(Failed, match="the last host was a server of melee's own"):
        second("time.sleep(0.6) or counter.host()")  # which is longer than its longest pause


@pytest.mark.slow
def test_a_process_that_connects_never_hosts_but_waits_for_the_next_host(start):
    first, connected = start(), start()
    first("app.open()")
    assert connected("app.connect() and counter.host()") == first.pid
    first.kill()
    connected.begin("counter.host()")
    [second] = opened(start())
    assert connected.result() == second.pid


@pytest.mark.slow
def test_a_connected_process_can_have_more_calls_under_way_than_it_has_descriptors(project, start):
    code = """
        import asyncio, os, resource, melee
        from objects import app, counter

        async def main():
            calls = asyncio.gather(*(melee.call(counter.add) for _ in range(300)))
            await asyncio.sleep(0)  # which begins them all, while the object is held
            os.mkdir("released")
            return sorted(await calls)

        resource.setrlimit(resource.RLIMIT_NOFILE, (32, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
        with app.open():
            print(asyncio.run(main()) == list(range(2, 302)))
    """
    [host] = opened(start())
    host("threads.submit(counter.hold)")
    wait_for((project.root / "held").exists)
    done = project.run(sys.executable, project.write("gather.py", code))
    assert (done.stdout, done.stderr) == ("True\n", "")


@pytest.mark.slow
def test_a_process_takes_over_from_a_trio_program(project, start):
    code = """
        import sys, trio
        from objects import app

        async def main():
            async with app.running():
                print("hosting", flush=True)
                await trio.to_thread.run_sync(sys.stdin.read)

        trio.run(main)
    """
    other, pipes = start(), {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(
        [sys.executable, project.write("host.py", code)], env=project.env, cwd=project.root, **pipes
    ) as host:
        assert host.stdout.readline() == b"hosting\n"
        assert other("app.open() and counter.host()") == host.pid
    assert other("counter.host()") == other.pid


@pytest.mark.slow
def test_a_connected_process_has_the_host_serve_the_inspector(start, capfd):
    first, second = start(), start()
    first("app.open() and counter.add()")
    second("app.open(inspector=True)")

    def page():
        url = wait_for(lambda: capfd.readouterr().err.partition("The inspector is at ")[2].strip())
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as response:
            return response.read().decode()

    assert "Counter" in page()
    first.kill()
    assert "Counter" in page()  # at the address of the second, which has taken over
