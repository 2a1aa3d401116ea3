"""The calls that stored jobs make, and whether a program can take them: for `check`, a resume and a handover."""

from __future__ import annotations

import inspect
from collections.abc import Sequence

from .._base import Defect, Json, cross, headline_of
from .._objects import UNKNOWN, BuiltClass, ErrorText, Program, SignatureTypes, reply_from
from .._storage import ON_TIMER, Job, Message, Operation, StoreView, Timer


def cross_each(args: Sequence[object]) -> list[Json]:
    """Copies of arguments, each of which may be nested as deeply as any value."""
    return [cross(arg, f"args[{index}]") for index, arg in enumerate(args)]


def job_arguments(job: Timer | Message) -> list[object]:
    """The arguments of a job's method, led by the reply, the unknown result or the error that it may report."""
    args: list[object] = [*cross_each(job.args)] if job.args else []  # a copy, since a job that fails is stored
    if isinstance(job, Message):
        if job.reply:
            return [reply_from(job.reply), *args]
        if job.is_unknown:
            return [UNKNOWN, *args]
        if job.failure:
            error = args[0] = ErrorText(args[0])
            error.remote_class = job.failure.remote_class
            error.reason = cross(job.failure.reason, "reason")
    return args


def unfit_data(error: Exception) -> Defect:
    problem = str(error) if isinstance(error, TypeError) else f"{headline_of(error)}."
    return Defect(
        f"Stored work has an argument that cannot be read. {problem} Keep the old type until that work is done."
    )


def refuse_unfit_work(program: Program, store: StoreView, name: str | None, but: int | None = None) -> None:
    """Raises unless the code has each method and operation that stored work names, and they take its arguments.

    It looks at the work of one object, except the job `but`, or with None at that of all the program's classes.
    """
    is_typed = False
    for call in store.jobs.stored_calls(name, but):
        class_name = program.current_name(call.class_name)
        if name is None and class_name not in program.classes:
            continue
        if call.kind == "method":
            _refuse_unfit_call(program.class_named(class_name), call.name, call.argument_count)
        else:
            _refuse_unfit_operation(program, call.name, call.argument_count)
        its_types = _types_of(program, class_name if call.kind == "method" else None, call.name)
        is_typed |= its_types is not None
    if is_typed:  # only then is each job worth reading
        for job in store.jobs.work_of(name, but):
            _refuse_unfit_values(program, job)


def _types_of(program: Program, class_name: str | None, name: str | None) -> SignatureTypes | None:
    """Of a method, or with no class an operation, if the program has that and it converts its arguments."""
    if class_name is None:
        its_types = program.policy(name).types() if name in program.operations else None
    else:
        built = program.classes.get(class_name)
        method = built.interface.methods.get(name or "") if built else None
        its_types = method.types if method else None
    return its_types if its_types and its_types.converts_arguments else None


def _refuse_unfit_values(program: Program, job: Job) -> None:
    receiver = job.receiver if isinstance(job, Message) else None
    class_name = program.current_name(receiver or job.object).partition("/")[0]
    calls: list[tuple[SignatureTypes | None, Sequence[object]]]
    if isinstance(job, Operation):
        calls = [(_types_of(program, class_name, each), [UNKNOWN, *job.args]) for each in (job.then, job.failed)]
        calls.append((_types_of(program, None, job.name), job.args))
    else:
        calls = [(_types_of(program, class_name, job.method), job_arguments(job))]
    for its_types, args in calls:
        try:
            if its_types:
                its_types.read_arguments(args)
        except Exception as error:
            raise unfit_data(error) from None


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
