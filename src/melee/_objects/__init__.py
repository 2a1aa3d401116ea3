"""What users write (Durable, handles, the outbox, routes, views), and the build that checks it.

Other packages may use the names below, and nothing else from here.
"""

from .build import Build as Build
from .clients import Client as Client
from .durable import Durable as Durable
from .durable import addressee as addressee
from .durable import is_durable as is_durable
from .durable import new_instance as new_instance
from .handles import Address as Address
from .handles import Interface as Interface
from .handles import address_of as address_of
from .handles import object_id as object_id
from .log import Log as Log
from .marks import operation as operation
from .marks import policy_of as policy_of
from .marks import projection as projection
from .messages import UNKNOWN as UNKNOWN
from .messages import Accepted as Accepted
from .messages import Entry as Entry
from .messages import Rejected as Rejected
from .messages import Reply as Reply
from .messages import Unapplied as Unapplied
from .messages import attempt as attempt
from .messages import idempotency_key as idempotency_key
from .messages import read as read
from .messages import reply_from as reply_from
from .messages import send as send
from .messages import sender as sender
from .methods import Method as Method
from .methods import bind_arguments as bind_arguments
from .methods import signature_after_self as signature_after_self
from .methods import takes_arguments as takes_arguments
from .outlines import SourceLine as SourceLine
from .outlines import is_users_file as is_users_file
from .outlines import is_users_module as is_users_module
from .program import BuiltClass as BuiltClass
from .program import Declarations as Declarations
from .program import Declaring as Declaring
from .program import Program as Program
from .program import ProgramHost as ProgramHost
from .program import declarations_of as declarations_of
from .routes import Route as Route
from .sources import Importer as Importer
from .sources import import_fault as import_fault
from .sources import source_files as source_files
from .step import Step as Step
from .step import StepSlot as StepSlot
from .storage import Storage as Storage
from .views import Views as Views
from .views import read_text as read_text
from .watching import Subscriber as Subscriber
from .watching import call as call
from .watching import call_limiter as call_limiter
from .watching import watch as watch
