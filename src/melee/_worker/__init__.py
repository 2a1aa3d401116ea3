"""The agenda, loaded objects, steps, clients, operations, consumers, the timeline.

Other packages may use the names below, and nothing else from here.
"""

from .advancing import Advance as Advance
from .advancing import advance_destination as advance_destination
from .advancing import clock_text as clock_text
from .advancing import span_of as span_of
from .attempts import Attempts as Attempts
from .driver import AdvanceReport as AdvanceReport
from .driver import Driver as Driver
from .driver import OnInterrupt as OnInterrupt
from .failures import as_remote as as_remote
from .failures import is_codes_fault as is_codes_fault
from .failures import reason_of as reason_of
from .feeds import Feed as Feed
from .injected_faults import FaultKind as FaultKind
from .loaded import Commit as Commit
from .loaded import Visit as Visit
from .loaded_object import LoadedObject as LoadedObject
from .operations import Interrupted as Interrupted
from .operations import UnfitOutcome as UnfitOutcome
from .owner import Owner as Owner
from .owner import assemble_worker as assemble_worker
from .owner import refuse_ahead as refuse_ahead
from .owner import start_worker as start_worker
from .read_model import ReadModel as ReadModel
from .read_model import RebuildFailure as RebuildFailure
from .stored_work import refuse_unfit_work as refuse_unfit_work
from .suspensions import SuspendedOn as SuspendedOn
from .suspensions import describe_on as describe_on
from .suspensions import parse_suspension as parse_suspension
from .timeline import Event as Event
from .timeline import Timeline as Timeline
from .timeline import Trace as Trace
from .timeline import abridged as abridged
from .worker import Worker as Worker
from .worker import waiting_consumers as waiting_consumers
from .worker import why_waiting as why_waiting
