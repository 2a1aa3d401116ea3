"""Tells whether a program can run the jobs that are stored: for `check`, a resume and a handover."""

from __future__ import annotations

import inspect

from .._base import Defect
from .._objects import BuiltClass, Program
from .._storage import ON_TIMER, StoreView


def refuse_unfit_work(program: Program, store: StoreView, name: str | None, but: int | None = None) -> None:
    """Raises unless the code has each method and operation that stored work names, and they take its arguments.

    It looks at the work of one object, except the job `but`, or with None at that of all the program's classes.
    """
    for call in store.jobs.stored_calls(name, but):
        class_name = program.current_name(call.class_name)
        if name is None and class_name not in program.classes:
            continue
        if call.kind == "method":
            _refuse_unfit_call(program.class_named(class_name), call.name, call.argument_count)
        else:
            _refuse_unfit_operation(program, call.name, call.argument_count)


def _refuse_unfit_operation(program: Program, name: str, count: int) -> None:
    if name not in program.operations:
        raise Defect(f"Stored work names the operation {name}, which the code does not have.")
    signature = program.policy(name).signature
    try:
        signature.bind(*[None] * count)
    except TypeError:
        raise _unfit_arguments(f"the operation {name}", signature, count) from None


def _refuse_unfit_call(built: BuiltClass, name: str, count: int) -> None:
    if name == ON_TIMER and not count and name not in built.interface.methods:  # every class inherits on_timer
        return
    method = built.method(name, public=False)
    if not method.takes_stored(count):
        raise _unfit_arguments(method.title, method.signature, count)


def _unfit_arguments(title: str, signature: inspect.Signature, count: int) -> Defect:
    arguments = "argument" if count == 1 else "arguments"
    return Defect(
        f"Stored work gives {count} {arguments} to {title}({', '.join(signature.parameters)}), "
        "whose parameters have changed. Keep the old ones, and give any new one a default, until that work is done."
    )
