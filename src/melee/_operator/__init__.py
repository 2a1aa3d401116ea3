"""Listings, the check, the operator's calls.

Other packages may use the names below, and nothing else from here.
"""

from .browsing import DataBrowser as DataBrowser
from .browsing import backup_origin as backup_origin
from .calls import CALLS as CALLS
from .calls import BadArguments as BadArguments
from .calls import ClassArg as ClassArg
from .calls import absolute_path as absolute_path
from .calls import is_timed_call as is_timed_call
from .check import Check as Check
from .data_folder import DataFolder as DataFolder
from .data_folder import backup_text as backup_text
from .data_folder import survey_files as survey_files
from .operator import InternalOperator as InternalOperator
from .operator import Operator as Operator
from .results import AppStatus as AppStatus
from .results import CheckReport as CheckReport
from .results import Inspection as Inspection
from .results import JobFacts as JobFacts
from .results import ObjectFacts as ObjectFacts
from .results import ReviveResult as ReviveResult
from .results import SuspensionFacts as SuspensionFacts
from .stored_object import StoredObject as StoredObject
