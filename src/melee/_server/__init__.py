"""The gateway, threads, connections, the timer loop, calls between processes.

Other packages may use the names below, and nothing else from here.
"""

from .console import Console as Console
from .core import run_interruptibly as run_interruptibly
from .gateway import Gateway as Gateway
from .gateway import Mode as Mode
from .remote import HANDOVER_SECONDS as HANDOVER_SECONDS
from .remote import Remote as Remote
from .server import Server as Server
from .server import ServerOptions as ServerOptions
from .server import write_stubs as write_stubs
from .takeover import file_checksum as file_checksum
from .takeover import host_facts as host_facts
from .takeover import our_checksums as our_checksums
from .virtual_time import VirtualTime as VirtualTime
