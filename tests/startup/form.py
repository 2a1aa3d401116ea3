"""Which form of melee a run tests: the package, or with MELEE_FORM=file the generated melee.py.

pytest loads this before melee's own plugin, so it decides what `import melee` finds.
"""

import os
import sys
from pathlib import Path

_HERE = Path(__file__).resolve().parent
_REPO = _HERE.parent.parent

FORM = os.environ.get("MELEE_FORM", "package")
HOME, MELEE_FILE = {
    "package": (_REPO / "src", _REPO / "src/melee/__init__.py"),
    "file": (_REPO, _REPO / "melee.py"),
}[FORM]
OUR_CODE = "src/melee/" if FORM == "package" else "melee.py"  # what is in the path of each frame of melee's
PYTHONPATH = f"{HOME}{os.pathsep}{_HERE}"  # for a process that a test starts. It brings sitecustomize.py too


def pytest_addoption():
    """The first hook that pytest calls, as it loads this."""
    sys.path.insert(0, str(HOME))
    os.environ["PYTHONPATH"] = PYTHONPATH


def pytest_report_header():
    return f"melee: the {FORM}, {MELEE_FILE}"
