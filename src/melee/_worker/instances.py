"""Gets an object ready for a step: creates it, migrates its database, makes its instance and runs its `on_load`.

The caller is visiting the object. A migration, a setup and an `on_load` are never part of the step that needed them:
each commits first, so that step's failure does not undo them.
"""

from __future__ import annotations

import contextlib
import weakref

from .._base import NotFound, Outage, blame, log_failure
from .._objects import BuiltClass, Durable, StepSlot, new_instance
from .._sqlite import MigrationFailed, applied_migrations, apply_migrations, refuse_gaps
from .._storage import Message, Store, Task, Timer, object_snapshot
from .executor import Executor
from .failures import as_remote, failure_of
from .injected_faults import FaultKind, Faults
from .loaded import Commit, LoadedObjects
from .loaded_object import LoadedObject
from .suspensions import parse_suspension, record_suspension, suspend_object, suspended_error


class Instances:
    """Makes the instances of objects, each for the version of its class that the host has now."""

    def __init__(self, executor: Executor, objects: LoadedObjects, faults: Faults | None) -> None:
        self._executor = executor
        self._objects = objects
        self._host = objects.host
        self._store = objects.store
        self._faults = faults
        # The classes that have passed `_compare_with_others`. It has no lock, since comparing twice does no harm.
        self._compared: weakref.WeakSet[BuiltClass] = weakref.WeakSet()

    def activate(self, obj: LoadedObject, job: Timer | Message | None) -> None:
        """Has an instance ready for a step, or raises Suspended."""
        if self._faults and obj.instance is not None and self._faults.inject(FaultKind.INSTANCE_DROPPED, name=obj.name):
            obj.instance = None
        is_ready = obj.instance is not None and obj.built is self._host.program.classes.get(obj.turn.class_name)
        if not obj.suspension and not is_ready:
            built = self.instantiate(obj)
            has_hooks = built.loads or built.projection
            if has_hooks and (error := failure_of(self._load, obj, built, job)):
                suspend_object(self._objects, obj, {"type": "Activation"}, error)
        if obj.suspension:
            raise suspended_error(obj, parse_suspension(obj.suspension))

    def _load(self, obj: LoadedObject, built: BuiltClass, job: Timer | Message | None) -> None:
        """Fills a new instance's caches. A stale projection is rebuilt now, since the step may ask the read model."""
        with Commit(self._objects, obj):
            self.fill_caches(obj, job)
            if built.projection and built.shape != obj.shape:
                error = failure_of(self._executor.project, obj)
                if error:
                    log_failure(error, f"The projection of {obj.name} could not be rebuilt")

    def fill_caches(self, obj: LoadedObject, job: Timer | Message | None = None) -> None:
        """Runs the instance's `on_load`, if its class has one."""
        if obj.built and obj.built.loads:
            with self._executor.observed("load", obj.name, "on_load", job):
                self._executor.run(obj, "on_load", reading=True)

    def instantiate(self, obj: LoadedObject) -> BuiltClass:
        """Migrates the database for today's class, and makes an instance that has yet to run `on_load`."""
        with self._store.lock:  # a rename holds this lock until the object's name and the code agree
            built = self._host.program.class_named(obj.turn.class_name)
        if obj.built is not built:
            file = self._objects.open_file(obj, built.image)
            obj.instance = None
            file.db.forget_values()  # which a migration may change
            try:
                if obj.number is None:  # a new object's migrations commit with its setup
                    if built not in self._compared:
                        self._compare_with_others(obj.turn.class_name, built)
                    apply_migrations(file.db, built.schema)
                else:
                    apply_migrations(file.db, built.schema, self._host.before_migration)
                    self._objects.committer.commit(obj)
            except MigrationFailed as failed:
                obj.drop_step()
                outage = Outage("MigrationError", f"{obj.name} cannot be migrated. {self._host.explain(failed)}")
                blame(outage, [(failed.fault.path, failed.fault.line, "")])
                raise outage from None
            except BaseException:
                obj.drop_step()
                raise
            obj.built = built
        obj.slot = StepSlot()
        obj.instance = new_instance(built.type, obj.slot)
        return built

    def _compare_with_others(self, class_name: str, built: BuiltClass) -> None:
        """Refuses a migration that existing objects have skipped, since no numbering could then suit old and new.

        If those objects have yet to take a migration, the host is told first, as before any change to stored data.
        """
        schema = built.schema
        store = self._store
        before_migration = self._host.before_migration
        fewest = 1 if before_migration else 2  # a gap takes two migrations, but the host hears of even one
        if isinstance(store, Store) and len(schema.migrations) >= fewest:
            self._objects.store_calls()
            applied = None
            if name := store.objects.last_used(class_name):
                with contextlib.suppress(Outage), object_snapshot(store, name) as (_, db):
                    applied = applied_migrations(db) if db else None
            if applied is not None:
                refuse_gaps(applied, schema)
                lacking = [each for each in schema.migrations if each.statements and each.number not in applied]
                after_migration = before_migration(schema, lacking) if before_migration else None
                if after_migration:
                    after_migration()  # the new object starts out with those migrations, so they count as run
        self._compared.add(built)

    def create(self, obj: LoadedObject, allowed: bool, job: Timer | Message | None) -> None:
        """Runs a new object's `setup` and its first `on_load`, as one commit."""
        if not allowed:
            raise NotFound(f"There is no {obj.name}.")
        built = self.instantiate(obj)
        now = self._host.now()
        try:
            with Commit(self._objects, obj) as effects:
                assert obj.file
                effects.create(obj.file.number, obj.file.page_size, now)
                # Messages that failed to create this object can be delivered now.
                if self._store.jobs.has_failed(obj.name):
                    effects.tasks.append(Task("inbox", obj.name))
                obj.file.name_object(obj.id, now)
                if built.type.setup is not Durable.setup:
                    with self._executor.observed("setup", obj.name, "setup", job):
                        self._executor.run(obj, "setup")
                if effects.destroys:
                    return
                # An object whose first on_load raises still exists. The first query then makes its projection.
                if failure := failure_of(self.fill_caches, obj, job):
                    record_suspension(obj, {"type": "Activation"}, failure, self._host.now())
                elif built.projection:
                    self._executor.project(obj)
        except BaseException as error:
            raise as_remote(error)  # noqa: B904 (its cause is set)
        if obj.suspension:
            obj.instance = None

    def reproject(self, obj: LoadedObject) -> None:
        """Stores an object's projection anew, without a step of the object's own."""
        built = self.instantiate(obj)
        with Commit(self._objects, obj):
            error = failure_of(lambda: self._executor.run(obj, "on_load", reading=True)) if built.loads else None
            if error:
                # One object's broken on_load must not fail every query, so the projection is tried without on_load.
                # A projection that needs a cache then raises. But if the class has a default for that attribute, the
                # projection would come out wrong instead.
                if built.has_attribute_defaults():
                    raise error
                self.instantiate(obj)
            self._executor.project(obj)
        obj.instance = None
