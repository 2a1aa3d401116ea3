"""Piped output on Windows is in a legacy code page, which lacks most characters."""

import json
from urllib.parse import quote

import pytest

from windows.programs import MELEE

pytestmark = pytest.mark.slow

ID = "é€雪🙂"  # cp437 has the first of these, and cp1252 the first two


def test_the_servers_log_has_any_id_in_utf_8(dev):
    dev.call("Monitor", ID, "ping", 0)
    dev.process.wait_for_output(f"timer Monitor/{ID} -> on_timer")
    assert ID in dev.get(f"/monitors/{quote(ID)}")


def test_a_command_takes_any_id_and_escapes_what_its_code_page_lacks(pulse, dev):
    printed = pulse.run("call", "Monitor", f"{ID} called", "report", PYTHONIOENCODING="cp1252").raw
    assert r"é€\u96ea\U0001f642 called" in printed.decode("cp1252")


@pytest.mark.thorough
def test_tables_errors_and_json_have_any_id(pulse, dev):
    dev.call("Monitor", f"{ID} listed", "ping")
    table = pulse.run("objects", PYTHONIOENCODING="cp437").raw
    assert r"é\u20ac\u96ea\U0001f642 listed" in table.decode("cp437")
    error = pulse.run("objects", "Monitor", f"{ID} absent", status=1, PYTHONIOENCODING="cp437").raw
    assert r"There is no Monitor/é\u20ac\u96ea\U0001f642 absent" in error.decode("cp437")
    assert f"{ID} listed" in [row["id"] for row in json.loads(pulse.run("objects", "--json").raw)]


@pytest.mark.thorough
def test_a_command_whose_reader_has_gone_ends_in_silence(pulse, dev):
    script = """if True:
        import os, subprocess, sys
        reading, writing = os.pipe()
        os.close(reading)
        sys.exit(subprocess.call([sys.executable, *sys.argv[1:]], stdout=writing))
    """
    command = pulse.python("-c", script, *MELEE, "objects")
    assert (command.wait(), command.output) == (1, "")
