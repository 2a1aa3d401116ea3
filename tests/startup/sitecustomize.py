"""Runs first in each Python that a test starts, and makes it fail if it would import the form that is not under test.

A copy that a test has made of either form is its own business.
"""

import os
import sys
from importlib.machinery import PathFinder

_REPO = os.path.dirname(os.path.dirname(os.path.dirname(os.path.realpath(__file__))))
_OTHER = os.path.join(_REPO, "src/melee/__init__.py" if os.environ.get("MELEE_FORM") == "file" else "melee.py")


class FormGuard:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if name == "melee" and (spec := PathFinder.find_spec(name)) and os.path.realpath(spec.origin or "") == _OTHER:
            raise SystemExit(f"This process would import {_OTHER}, which is not the form under test.")


sys.meta_path.insert(0, FormGuard)
