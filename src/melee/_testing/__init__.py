"""The sandbox, seeds, the test client.

Other packages may use the names below, and nothing else from here.
"""

from .sandbox import Firing as Firing
from .sandbox import Sandbox as Sandbox
from .sandbox import note_injected_faults as note_injected_faults
