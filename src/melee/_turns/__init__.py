"""Hosts, leases, turns, transactions, streams.

Other packages may use the names below, and nothing else from here.
"""

from .hosts import OperationRun as OperationRun
from .hosts import after_restore as after_restore
from .hosts import as_guest as as_guest
from .hosts import find_host as find_host
from .hosts import nearby_hosts as nearby_hosts
from .hosts import now as now
from .hosts import on_trio_thread as on_trio_thread
from .hosts import open_hosts as open_hosts
from .hosts import register_host as register_host
from .hosts import running_operation as running_operation
from .hosts import unregister_host as unregister_host
from .leases import Cancellation as Cancellation
from .leases import Host as Host
from .leases import Interruptible as Interruptible
from .leases import Lease as Lease
from .leases import Turn as Turn
from .leases import TurnedAway as TurnedAway
from .leases import run_leased as run_leased
from .leases import this_thread as this_thread
from .leases import waits_lock as waits_lock
from .requests import ObjectSummary as ObjectSummary
from .requests import QueryAnswer as QueryAnswer
from .requests import Question as Question
from .requests import SentMessage as SentMessage
from .requests import StoredReply as StoredReply
from .requests import SummaryPage as SummaryPage
from .streams import DESTROYED as DESTROYED
from .streams import UNSAVED as UNSAVED
from .streams import Broadcaster as Broadcaster
from .streams import Close as Close
from .streams import Link as Link
from .streams import Member as Member
from .streams import Outgoing as Outgoing
from .streams import Room as Room
from .streams import Rooms as Rooms
from .streams import Send as Send
from .streams import Stream as Stream
from .transactions import Sql as Sql
from .transactions import Transaction as Transaction
