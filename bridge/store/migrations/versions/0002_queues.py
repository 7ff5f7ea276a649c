"""Shuts 0.1.0 out, allows producers two-phase commit, and keeps automatic ids unique through a restore."""

from alembic import op

from bridge.store.schema import CLOCK

revision = "0002"
down_revision = "0001"

REFUSAL = "'a newer queue-bridge has upgraded this database: upgrade this instance too'"
IS_OLD = "NEW.session LIKE 'queue-bridge %'"  # later releases put a slash after the name


def upgrade() -> None:
    dialect = op.get_context().dialect.name
    shut_out_first_release(dialect)
    # `created_at` starts again at a replay or a due time. Its first value is then kept here, for the automatic id.
    op.execute("ALTER TABLE bridge_messages ADD COLUMN inserted_at BIGINT")
    # The rows that are there keep the automatic ids that they have, which lack the time.
    op.execute("ALTER TABLE bridge_store ADD COLUMN timed_ids_from BIGINT")
    op.execute(f"UPDATE bridge_store SET timed_ids_from = {CLOCK[dialect]}")
    if dialect == "postgresql":
        # PREPARE TRANSACTION fails after a NOTIFY, and a trigger cannot know how its transaction will end.
        op.execute(
            "CREATE OR REPLACE FUNCTION bridge_notify() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN\n"
            "  IF current_setting('max_prepared_transactions') = '0' THEN\n"
            "    PERFORM pg_notify('bridge_messages', name) FROM (\n"
            "      SELECT DISTINCT CASE WHEN due_at IS NULL THEN left(queue, 1000) ELSE '' END AS name FROM added\n"
            "    ) AS queues;\n"
            "  END IF;\n"
            "  RETURN NULL;\nEND $$"
        )


def shut_out_first_release(dialect: str) -> None:
    """0.1.0 reads the schema's version only when it starts, so one that was frozen or cut off would work on."""
    # Each of its inserts names this column, and no producer's does.
    op.execute("ALTER TABLE bridge_messages RENAME COLUMN order_key TO ordering_key")
    # It claims rows only under a lease, so its leases end, and it can take no new one.
    op.execute("UPDATE bridge_instances SET ended = 'lost' WHERE ended IS NULL")
    trigger = "CREATE TRIGGER bridge_instances_release BEFORE INSERT ON bridge_instances FOR EACH ROW"
    if dialect == "sqlite":
        op.execute(f"{trigger} WHEN {IS_OLD} BEGIN SELECT RAISE(ABORT, {REFUSAL}); END")
    else:
        op.execute(
            "CREATE FUNCTION bridge_instances_refuse() RETURNS trigger LANGUAGE plpgsql AS "
            f"$$ BEGIN RAISE EXCEPTION {REFUSAL}; END $$"
        )
        op.execute(f"{trigger} WHEN ({IS_OLD}) EXECUTE FUNCTION bridge_instances_refuse()")
