"""Cutting off a step that spins changes nothing in the `logging` of the program that hosts it."""

import pytest
from support import wait_for

from embedding.programs import Failed, opened

OBJECTS = """
    import logging, os, time, melee

    chatter = logging.getLogger("chatter")
    chatter.addHandler(logging.FileHandler(os.devnull))
    chatter.propagate = False

    def settings():
        loggers = [logging.root, chatter]
        parts = [logging.getLogRecordFactory(), logging.getLoggerClass(), logging.Logger.handle]
        return repr([*parts, *([each.level, each.handlers, each.filters] for each in loggers)])

    class Spinner(melee.Durable):
        def spin(self, logs):
            try:
                while True:
                    if logs:
                        chatter.warning("again")
                    sum(number for number in range(10_000))
            finally:
                open("ended", "w").close()

    app = melee.App(classes=[Spinner], timeout=0.2)
"""


@pytest.mark.slow
@pytest.mark.parametrize("logs", [False, True], ids=["a silent loop", "a loop that logs"])
def test_the_programs_logging_is_as_it_was_after_a_step_has_spun_until_its_deadline(project, start, logs):
    project.write("objects.py", OBJECTS)
    host, caller = start(), start()
    before = host("settings()")
    opened(host, caller)
    with pytest.raises(Failed, match="Timeout"):
        caller(f"Spinner.get('s').spin({logs})")
    wait_for((project.root / "ended").exists)
    assert host("chatter.warning('no lock is left held') or settings()") == before
