"""`melee advance` refuses a moment for which Python has no date, as on Windows before 1970 and after the year 3000."""

from contract_app import assert_refused, tally_project
from support import with_prelude

# Gives every system the calendar of Windows.
SHORT_CALENDAR = """import os, time
localtime = time.localtime
time.localtime = lambda at=None: os.close(-1) if at and at > 32_536_850_399 else localtime(at)"""


def test_the_clock_stays_within_the_years_that_the_system_has(project):
    tally_project(project.root)
    project.start("dev", program=with_prelude(SHORT_CALENDAR))
    for when in ("3020-01-01T09:00", "3020-01-01T09:00Z", "52000w"):
        assert_refused(project.melee("advance", when), "outside the years")
    assert_refused(project.melee("advance", "1960-01-01T09:00"), "1960-01-01T09:00 ")
    assert_refused(project.melee("rewind", "--yes"), "nothing to rewind")
