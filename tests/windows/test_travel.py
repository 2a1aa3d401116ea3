"""`.ci/windows` has Linux and Windows take turns at these visits. Here one system makes them all."""

from pathlib import Path

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.thorough]


def test_objects_whose_ids_are_no_file_names_are_whole_at_the_next_visit(home):
    for number in "01":
        visit = home.python(str(Path(__file__).with_name("visit.py")), str(home.root), number)
        assert visit.wait() == 0, visit.output
        assert "found the data whole" in visit.output
