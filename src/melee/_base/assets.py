"""Reads the scripts, styles and templates that lie beside the modules.

They are read as melee is imported, so an upgrade on the disk never mixes with running code. In melee.py each call
is replaced by the file's text, and this module is left out.
"""

import os


def read_asset(module_file: str, name: str) -> str:
    """src/bundle.py needs each call written as `read_asset(__file__, "a literal")`."""
    with open(os.path.join(os.path.dirname(module_file), name), encoding="utf-8") as file:
        return file.read()
