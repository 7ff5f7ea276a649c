"""The first schema."""

from typing import Any

import sqlalchemy as sa
from alembic import op
from sqlalchemy import BigInteger, Column, Integer, LargeBinary, Text

from bridge.store.schema import CLOCK

revision = "0001"
down_revision = None

SERIAL = BigInteger().with_variant(Integer(), "sqlite")
NAME = Text().with_variant(Text(collation="C"), "postgresql")  # compared byte by byte, as SQLite does


def required(name: str, kind: Any, default: Any = None) -> Column[Any]:
    return Column(name, kind, nullable=False, server_default=default)


def key(name: str, kind: Any = Text) -> Column[Any]:
    return Column(name, kind, primary_key=True, autoincrement=False)


def serial() -> Column[Any]:
    return Column("id", SERIAL, sa.Identity(), primary_key=True)


def optional(kind: Any, *names: str) -> list[Column[Any]]:
    return [Column(name, kind) for name in names]


def upgrade() -> None:
    dialect = op.get_context().dialect.name
    create_messages(dialect)
    op.create_table("bridge_store", key("id"))
    random = "lower(hex(randomblob(8)))" if dialect == "sqlite" else "left(md5(gen_random_uuid()::text), 16)"
    op.execute(f"INSERT INTO bridge_store (id) VALUES ({random})")
    op.create_table(
        "bridge_receipts",
        key("key", LargeBinary),
        required("expires_at", BigInteger),
        Column("content", LargeBinary),
        sqlite_with_rowid=False,
    )
    op.execute("CREATE INDEX bridge_receipts_expiry ON bridge_receipts (expires_at)")
    op.create_table(
        "bridge_instances",
        key("id"),
        *optional(Text, "name", "host", "machine", "session", "ended"),
        Column("pid", Integer),
        *optional(BigInteger, "started_at", "seen_at", "lease_until"),
    )
    op.create_table(
        "bridge_rules", key("name"), Column("paused_at", BigInteger), *optional(Text, "paused_by", "holder")
    )
    op.create_table(
        "bridge_workers",
        key("instance"),
        key("rule"),
        *optional(Text, "state", "reason"),
        *optional(BigInteger, "since", "backlog"),
        Column("held", Integer),
    )
    op.create_table("bridge_counters", key("subject"), key("name"), *optional(BigInteger, "value", "updated_at"))
    op.create_table("bridge_samples", key("at", BigInteger), key("rule"), *optional(BigInteger, "delivered", "failed"))
    op.create_table(
        "bridge_reports",
        key("id"),
        *optional(Text, "rule", "instance", "lease", "counts", "status"),
        *optional(BigInteger, "started_at", "ended_at"),
    )
    op.execute("CREATE INDEX bridge_reports_time ON bridge_reports (started_at)")
    op.create_table("bridge_census", key("queue"), key("state"), *optional(BigInteger, "total", "counted_at"))
    op.create_table(
        "bridge_alerts",
        serial(),
        *optional(Text, "kind", "subject", "text"),
        *optional(BigInteger, "total", "raised_at", "told_at", "cleared_at"),
    )
    op.execute("CREATE UNIQUE INDEX bridge_alerts_open ON bridge_alerts (kind, subject) WHERE cleared_at IS NULL")
    op.create_table(
        "bridge_audit", serial(), *optional(Text, "who", "action", "subject"), *optional(BigInteger, "at", "total")
    )


def create_messages(dialect: str) -> None:
    # SQLite stores any value in any column, and a date as text would never be due.
    checks = [sa.CheckConstraint("typeof(due_at) IN ('integer', 'null')", name="due_at_is_epoch_milliseconds")]
    op.create_table(
        "bridge_messages",
        serial(),
        required("queue", NAME),
        required("state", Text, "ready"),
        Column("claim", Text),
        Column("due_at", BigInteger),
        required("created_at", BigInteger, sa.text(f"({CLOCK[dialect]})")),
        required("attempts", Integer, "0"),
        required("crashes", Integer, "0"),
        *optional(NAME, "group_key", "order_key", "message_id", "correlation_id", "origin_id"),
        *optional(Text, "content_type", "rule", "cause", "error"),
        Column("failed_at", BigInteger),
        Column("fingerprint", LargeBinary),
        Column("parameters", Text, server_default="{}"),
        *optional(Text, "properties", "history", "detail"),
        Column("body", LargeBinary),  # last, so that SQLite reaches the other columns without reading it
        *(checks if dialect == "sqlite" else []),
        sqlite_autoincrement=True,  # or a late acknowledgement could meet a new row with an old id
    )
    # Each condition is worded so that only the statements meant for its index imply it; see schema.py.
    for name, columns, condition in (
        ("ready", "queue, id", "state <> 'dead' AND claim IS NULL AND due_at IS NULL"),
        ("waiting", "queue, due_at", "due_at IS NOT NULL"),
        ("scheduled", "queue, id", "state = 'ready' AND due_at IS NOT NULL"),
        ("claimed", "queue, claim", "claim IS NOT NULL"),
        ("ordered", "queue, coalesce(order_key, group_key, ''), id", "(state || '') <> 'dead'"),
        ("failed", "state, queue, id", "state <> 'ready'"),
        ("by_cause", "state, queue, rule, cause, id", "state <> 'ready'"),
        ("by_id", "substr(message_id, 1, 200)", "state <> 'ready' AND message_id IS NOT NULL"),
        ("by_origin", "substr(origin_id, 1, 200)", "state <> 'ready' AND origin_id IS NOT NULL"),
        ("by_correlation", "substr(correlation_id, 1, 200)", "state <> 'ready' AND correlation_id IS NOT NULL"),
    ):
        op.execute(f"CREATE INDEX bridge_messages_{name} ON bridge_messages ({columns}) WHERE {condition}")
    if dialect == "postgresql":
        # Vacuum after a fixed number of deletions, however many rows wait; giving pages back would lock the table.
        op.execute(
            "ALTER TABLE bridge_messages SET (autovacuum_vacuum_scale_factor = 0, "
            "autovacuum_vacuum_threshold = 20000, vacuum_truncate = false)"
        )
        op.execute(
            "CREATE FUNCTION bridge_notify() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN\n"
            "  PERFORM pg_notify('bridge_messages', name) FROM (\n"
            "    SELECT DISTINCT CASE WHEN due_at IS NULL THEN left(queue, 1000) ELSE '' END AS name FROM added\n"
            "  ) AS queues;\n"
            "  RETURN NULL;\nEND $$"
        )
        op.execute(
            "CREATE TRIGGER bridge_notify AFTER INSERT ON bridge_messages REFERENCING NEW TABLE AS added "
            "FOR EACH STATEMENT EXECUTE FUNCTION bridge_notify()"
        )
