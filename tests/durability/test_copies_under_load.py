"""`tar` copies a folder while clients move money. Each copy serves one real moment, or is refused for good."""

import contextlib
import random
import shutil
import subprocess
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from audit import Audit, Event, lay_out
from support import LONG, Project, wait_for

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("tar"), reason="there is no tar on PATH")]

COPIES, CLIENTS = 50 if LONG else 4, 3


def copy(data, archive, choose):
    """Each disk lists a folder in an order of its own, and compressing makes the copy take longer."""
    names = sorted(path.name for path in data.iterdir())
    choose.shuffle(names)
    done = subprocess.run(["tar", choose.choice(["-cf", "-czf"]), archive, "-C", data, *names], capture_output=True)
    assert archive.exists(), done.stderr  # its exit code only says that files changed as it read them


@pytest.fixture(scope="module")
def taken(tmp_path_factory):
    """The archives, all that the clients did, and a sound backup from before them."""
    with contextlib.closing(lay_out(Project(tmp_path_factory.mktemp("load")))) as project:
        server, choose, stop = project.start("serve"), random.Random(0), threading.Event()
        history = [Event.chosen(choose).post(server) for _ in range(20)]
        good = project.root / "good", {event.number for event in history}
        assert project.ask(server, "backup", path=str(good[0])).status == 200

        def move_money(seed):
            choose = random.Random(seed)
            while not stop.is_set():
                history.append(Event.chosen(choose).post(server))

        archives = [project.root / f"{number}.tar" for number in range(COPIES)]
        with ThreadPoolExecutor(CLIENTS) as threads:
            clients = [threads.submit(move_money, seed + 1) for seed in range(CLIENTS)]
            try:
                for archive in archives:
                    goal = len(history) + choose.randint(10, 60)
                    wait_for(lambda goal=goal: len(history) > goal or any(each.done() for each in clients))
                    copy(project.data, archive, choose)
            finally:
                stop.set()
            for client in clients:
                client.result()
        assert server.stop() == 0
    return archives, history, good


@pytest.fixture(scope="module")
def verdicts():
    yield (verdicts := Counter())
    print(f"\n{verdicts.total()} copies: {dict(verdicts)}")


@pytest.mark.parametrize("number", range(COPIES))
def test_a_copy_serves_one_real_moment_or_is_refused_with_a_way_out_that_works(project, taken, verdicts, number):
    archives, history, good = taken
    lay_out(project).data.mkdir()
    subprocess.run(["tar", "-xf", archives[number], "-C", project.data], check=True)
    verdict = Audit(project, [history], good, random.Random(number), by_commands=number % 4 == 3).verdict()
    print("The verdict:", verdict)
    verdicts[verdict] += 1
