"""What users write (Durable, handles, the outbox, routes, views), and the build that checks it.

Other packages may use the names below, and nothing else from here.
"""

from .attributes import has_attribute_defaults as has_attribute_defaults
from .build import Build as Build
from .build import is_durable as is_durable
from .build import takes_arguments as takes_arguments
from .durable import Durable as Durable
from .durable import addressee as addressee
from .handles import Handle as Handle
from .handles import object_id as object_id
from .marks import operation as operation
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
from .methods import CLIENT_HOOKS as CLIENT_HOOKS
from .methods import Method as Method
from .methods import bind_arguments as bind_arguments
from .methods import signature_after_self as signature_after_self
from .methods import signature_of as signature_of
from .outlines import is_users_file as is_users_file
from .outlines import is_users_module as is_users_module
from .outlines import place_of as place_of
from .program import BuiltClass as BuiltClass
from .program import Declarations as Declarations
from .program import Program as Program
from .program import blank_program as blank_program
from .program import move_python_clocks as move_python_clocks
from .routes import PLACEHOLDER as PLACEHOLDER
from .routes import Route as Route
from .sources import Importer as Importer
from .sources import import_fault as import_fault
from .sources import source_files as source_files
from .step import Client as Client
from .step import Log as Log
from .step import Step as Step
from .step import Storage as Storage
from .views import Views as Views
from .views import read_text as read_text
from .watching import Subscriber as Subscriber
from .watching import call as call
from .watching import call_limiter as call_limiter
from .watching import watch as watch
