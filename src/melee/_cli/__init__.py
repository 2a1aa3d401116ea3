"""Commands, the starter app, the pytest plugin's hooks.

Other packages may use the names below, and nothing else from here.
"""

from .main import run_command_line as run_command_line
from .plugin import pytest_addoption as pytest_addoption
from .plugin import pytest_configure as pytest_configure
from .plugin import pytest_generate_tests as pytest_generate_tests
from .plugin import pytest_runtest_makereport as pytest_runtest_makereport
