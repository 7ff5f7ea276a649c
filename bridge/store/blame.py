"""Whether a database's error is the fault of the values that we sent, or an outage.

A wrong outage holds a rule up and raises an alert. A wrong refusal turns every message into a dead letter. So an error
counts as a refusal only where another message could have passed.
"""

import sqlite3
from typing import Any

# The classes of SQLSTATE that PostgreSQL defines and that no value can cause.
_OUTAGES = {
    *("03", "08", "28", "3D", "3F", "57", "F0", "HV"),  # the connection, the login, a shutdown
    *("0B", "0Z", "20", "24", "25", "26", "2D", "34", "3B", "40", "55", "72"),  # transactions, locks, a standby
    *("0A", "0F", "0L", "0P", "2B", "42"),  # rights, and tables that are not as we made them
    *("53", "58", "XX"),  # disk, memory, corruption
}
_SEQUENCE_USED_UP = "2200H"
_TOO_DEEP = "54001"
_TOO_LARGE_TO_INDEX = ("index_form_tuple", "_bt_check_third_page", "_bt_findinsertloc", "GinFormTuple")


def is_refusal(error: BaseException) -> bool:
    """`error` is the driver's own."""
    if isinstance(error, sqlite3.Error):
        # These are SQLITE_CONSTRAINT (also a trigger's RAISE), SQLITE_MISMATCH and SQLITE_TOOBIG. A JSON function in a
        # user's index or trigger gives the same code as a missing table does.
        return isinstance(error, sqlite3.IntegrityError | sqlite3.DataError) or str(error) == "malformed JSON"
    if state := getattr(error, "sqlstate", None):
        return _postgres_refused(state, error.diag)  # type: ignore[attr-defined]
    return type(error).__name__ == "DataError"  # psycopg would not send the value


def _postgres_refused(state: str, details: Any) -> bool:
    if state.startswith("54"):
        # A limit. The server gives 54000 also when it stops all writes before transaction ids wrap around, and when a
        # table is full. Only the function that raised it tells them apart in every language of its messages.
        return state == _TOO_DEEP or (details.source_function or "").startswith(_TOO_LARGE_TO_INDEX)
    if details.constraint_name == "bridge_messages_pkey":  # the sequence is behind the rows, as after a partial restore
        return False
    if state == "23514" and details.source_function == "ExecFindPartition":  # nobody has made the next partition
        return False
    # What is left are bad data (22), constraints (23, 44), and whatever a user's trigger raises (P0, 38, its own).
    return state != _SEQUENCE_USED_UP and state[:2] not in _OUTAGES
