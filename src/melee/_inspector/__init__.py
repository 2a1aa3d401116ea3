"""The pages under /_melee.

Other packages may use the names below, and nothing else from here.
"""

from .inspector import Inspector as Inspector
from .pages import relative_time as relative_time
