"""Connections, logs and their syncs, migrations.

Other packages may use the names below, and nothing else from here.
"""

from .database import Database as Database
from .database import OnlyReads as OnlyReads
from .database import ReaderPool as ReaderPool
from .database import RunSql as RunSql
from .database import empty_image as empty_image
from .database import never_free as never_free
from .database import rows_if_made as rows_if_made
from .database import sql_identifier as sql_identifier
from .migrations import MIGRATIONS_TABLE as MIGRATIONS_TABLE
from .migrations import NOT_SQL as NOT_SQL
from .migrations import BeforeMigration as BeforeMigration
from .migrations import Migration as Migration
from .migrations import MigrationFailed as MigrationFailed
from .migrations import Schema as Schema
from .migrations import applied_migrations as applied_migrations
from .migrations import apply_migrations as apply_migrations
from .migrations import is_down_migration as is_down_migration
from .migrations import is_vacuum as is_vacuum
from .migrations import migration_number as migration_number
from .migrations import migration_version as migration_version
from .migrations import number_of_down_migration as number_of_down_migration
from .migrations import parse_migration as parse_migration
from .migrations import refuse_gaps as refuse_gaps
from .migrations import refuse_lost_parents as refuse_lost_parents
from .migrations import unapplied_migrations as unapplied_migrations
from .migrations import versions_of as versions_of
from .outages import disk_errors as disk_errors
from .outages import is_transient as is_transient
from .outages import storage_error as storage_error
from .stored_values import refuse_unfit_values as refuse_unfit_values
from .wal import Wal as Wal
