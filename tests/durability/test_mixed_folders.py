"""The parts of a folder are mixed from several moments, dropped, emptied and cut short, as a seed chooses."""

import contextlib
import functools
import itertools
import os
import random
import shutil
import signal
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import pytest
from audit import ACCOUNTS, SKEWED, WHOLE, Audit, Event, glance, lay_out
from support import LONG, Project, stored_values, wait_for

pytestmark = pytest.mark.slow

SEEDS, SEEDS_FOR_EACH_PAST = 300 if LONG else 8, 50
STORE, APP_DB = ([f"{name}.sqlite{end}" for end in ("", "-wal", "-shm")] for name in ("store", "app"))


@dataclass
class Moment:
    name: str
    folder: Path
    history: list


class Past:
    """Runs the bank, and keeps its folder as it is at clean stops and kills, along three histories that diverge."""

    def __init__(self, project, seed):
        self.project, self.choose, self.moments, self.history = lay_out(project), random.Random(seed), [], []
        self._start()
        self._work(20)
        first = self._end("the first stop", signal.SIGTERM)

        self._start()
        self._work(10)
        self.good = project.root / "good", {event.number for event in self.history}
        assert project.ask(self.server, "backup", path=str(self.good[0])).status == 200
        backed_up = list(self.history)
        self._freeze("a kill soon after a start")
        self._work(10, then_checkpoint=True)
        self._freeze("a kill after a checkpoint")
        self._work(self.choose.randint(60, 120))  # enough for the store's log to start over
        self._end("a kill after much work", signal.SIGKILL)

        self._start()
        self._work(10)
        self._end("a stop after a kill", signal.SIGTERM)

        self._start()
        assert project.ask(self.server, "restore", path=str(self.good[0])).status == 200
        self.history = backed_up
        self._work(10, then_checkpoint=True)
        self._freeze("a kill after a restore")
        self._work(10)
        self._end("a stop after a restore", signal.SIGTERM)

        shutil.rmtree(project.data)
        shutil.copytree(first.folder, project.data)
        self.history = list(first.history)
        self._start()
        self._work(10, then_checkpoint=True)
        self._freeze("a kill of a plain copy")
        self._work(10)
        self._end("a stop of a plain copy", signal.SIGTERM)

    def _start(self):
        self.server = self.project.start("serve")

    def _work(self, count, then_checkpoint=False):
        self.history += [Event.chosen(self.choose).post(self.server) for _ in range(count)]
        if then_checkpoint:
            ticks = self.project.ask(self.server, "call", cls="Probe", id="past", method="tick").json()
            wait_for(lambda: stored_values(self.project.data / "objects/Probe/past.sqlite").get("ticks") == ticks)
            self._work(3)

    def _freeze(self, name):
        """Keeps what kill -9 would leave now, and lets the same process go on."""
        self.server.process.send_signal(signal.SIGSTOP)
        os.waitpid(self.server.process.pid, os.WUNTRACED)
        self._keep(name)
        self.server.process.send_signal(signal.SIGCONT)

    def _end(self, name, how):
        assert self.server.stop(how) == (0 if how == signal.SIGTERM else -how)
        return self._keep(name)

    def _keep(self, name):
        copy = shutil.copytree(self.project.data, self.project.root / name, ignore=shutil.ignore_patterns("backups"))
        self.moments.append(Moment(name, copy, list(self.history)))
        return self.moments[-1]

    def audit(self, project, choose, by_commands=False):
        return Audit(project, self.histories, self.good, choose, by_commands)

    @property
    def histories(self):
        return [moment.history for moment in reversed(self.moments)]


@pytest.fixture(scope="module")
def past_of(tmp_path_factory):
    @functools.cache
    def past_of(seed):
        with contextlib.closing(Project(tmp_path_factory.mktemp("past"))) as project:
            return Past(project, seed)

    return past_of


@pytest.fixture(scope="module")
def verdicts():
    yield (verdicts := Counter())
    print(f"\n{verdicts.total()} mixtures: {dict(verdicts)}")


def object_files(*folders):
    return sorted({str(path.relative_to(folder)) for folder in folders for path in folder.glob("objects/*/*.sqlite")})


def take(names, source, data):
    """Makes those files as they are in another folder, which may lack them."""
    for name in names:
        (data / name).unlink(missing_ok=True)
        if (source / name).exists():
            (data / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(source / name, data / name)


def cut(path, choose):
    """Leaves any number of bytes, or only whole pages, or only whole frames of a log."""
    content = path.read_bytes()
    start, unit = (32, 24 + int.from_bytes(content[8:12])) if path.name.endswith("-wal") else (0, 4096)
    size = choose.randrange(max(len(content), 1))
    if choose.random() < 0.6 and size > start:
        size -= (size - start) % unit
    os.truncate(path, size)
    return size


def spoil(data, moments, choose):
    """Does one thing to one part of the folder, and says what."""
    other = choose.choice(moments)
    objects = object_files(data, other.folder)
    is_mixed = choose.random() < 0.55
    store, app_db = ([name for name in part if is_mixed or (data / name).exists()] or part for part in (STORE, APP_DB))
    parts = [[choose.choice(store)], [choose.choice(app_db)]] * 2
    parts += [STORE, APP_DB, STORE[1:], APP_DB[1:], STORE + APP_DB]
    if accounts := [name for name in objects if "Account" in name]:
        parts += [[choose.choice(names)] for names in [accounts] * 5 + [objects] * 2] + [objects]
    names = choose.choice(parts)
    if is_mixed:
        take(names, other.folder, data)
        return f"{names} from {other.name}"
    paths = [data / name for name in names if (data / name).exists()]
    harm = choose.choice(["dropped", "emptied", "cut", "cut"])
    if harm == "cut":
        return f"{names} cut to {[cut(path, choose) for path in paths]}"
    for path in paths:
        path.unlink() if harm == "dropped" else os.truncate(path, 0)
    return f"{names} {harm}"


def spoil_surely(data, moments, choose):
    def state():
        return {path: path.read_bytes() for path in data.rglob("*.sqlite*")}

    before = state()
    for _ in range(20):
        what = spoil(data, moments, choose)
        if state() != before:
            return what
    return "nothing more"


def mix(data, moments, choose):
    base = choose.choice(moments)
    shutil.copytree(base.folder, data)
    if choose.random() < 0.05:  # each part from a moment of its own
        sources = {name: choose.choice(moments) for name in STORE + APP_DB + object_files(data)}
        for name, moment in sources.items():
            take([name], moment.folder, data)
        return [f"{name} from {moment.name}" for name, moment in sources.items()]
    return [base.name, *(spoil_surely(data, moments, choose) for _ in range(choose.choice([1, 1, 1, 2, 2, 3])))]


@pytest.mark.parametrize("index", range(9) if LONG else [2, 3, 5])
def test_a_folder_as_a_stop_or_a_kill_left_it_is_served_with_all_that_was_answered(project, past_of, index):
    past = past_of(0)
    shutil.copytree(past.moments[index].folder, lay_out(project).data)
    audit = past.audit(project, random.Random(0))
    assert audit.verdict() == WHOLE
    assert audit.found == {event.number for event in past.moments[index].history}


@pytest.mark.parametrize("seed", range(SEEDS))
def test_a_mixture_serves_one_real_moment_or_is_refused_with_a_way_out_that_works(project, past_of, verdicts, seed):
    past, choose = past_of(seed // SEEDS_FOR_EACH_PAST), random.Random(seed)
    print("The folder:", *mix(lay_out(project).data, past.moments, choose), sep="\n  ")
    verdict = past.audit(project, choose, by_commands=seed % 4 == 3).verdict()
    print("The verdict:", verdict)
    verdicts[verdict] += 1


SWAPS = [[name] for name in STORE + APP_DB] + [STORE, APP_DB, STORE[1:], APP_DB[1:], STORE + APP_DB]
SWAPS += [[f"objects/Account/{id}.sqlite"] for id in ACCOUNTS]


@pytest.mark.skipif(not LONG, reason="it is one of the long forms, which MELEE_LONG=1 chooses")
@pytest.mark.parametrize("names", SWAPS, ids=" ".join)
def test_one_part_from_any_other_moment_gives_one_real_moment_or_a_refusal(tmp_path, past_of, names):
    past, verdicts, wrong = past_of(0), Counter(), []
    for base, other in itertools.permutations(past.moments, 2):
        take(names, other.folder, data := shutil.copytree(base.folder, tmp_path / "data"))
        try:
            verdict = glance(data, past.histories)
            verdicts[verdict] += 1
            assert verdict != SKEWED or "stop" not in base.name, "a stop ties all of app.db to the store"
        except AssertionError as error:
            wrong.append(f"{base.name}, with that of {other.name}: {error}")
        shutil.rmtree(data)
    print(f"\n{verdicts.total()} swaps of {names}: {dict(verdicts)}")
    assert not wrong, "\n".join(wrong)
