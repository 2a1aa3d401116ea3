"""Guards the table `_melee_values`, whose rows a migration or an operator may change with SQL."""

from __future__ import annotations

import json

from .._base import BadInput, check_value, loads
from .database import Database


def refuse_unfit_values(db: Database) -> None:
    """Refuses a row that `put` could not have stored."""
    for key, value in db.stream("SELECT key, value FROM _melee_values"):
        if not isinstance(key, str):
            raise BadInput(f"A key is text, and {key!r} is not.")
        try:
            check_value(loads(value)[0], "It")
            json.loads(value)  # unlike `loads`, this refuses any text after the value
        except (TypeError, ValueError, RecursionError):
            advice = "Text needs its quotes: json_quote('text')."
            raise BadInput(f"The value under {key!r} would not be JSON. {advice}") from None
