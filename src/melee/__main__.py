"""`python -m melee`, and `python melee.py` for the one file."""

import sys

from ._base import stand_in_for_imports
from ._cli import run_command_line

if __name__ == "__main__":
    stand_in_for_imports()
    sys.exit(run_command_line())
