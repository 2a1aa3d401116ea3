"""Listings, the check, the operator's calls.

Other packages may use the names below, and nothing else from here.
"""

from .calls import CALLS as CALLS
from .calls import BadArguments as BadArguments
from .calls import ClassArg as ClassArg
from .calls import absolute_path as absolute_path
from .calls import is_timed_call as is_timed_call
from .check import Check as Check
from .listings import Listing as Listing
from .listings import job_facts as job_facts
from .listings import select_rows as select_rows
from .listings import suspension_facts as suspension_facts
from .listings import timer_facts as timer_facts
from .operator import Operator as Operator
