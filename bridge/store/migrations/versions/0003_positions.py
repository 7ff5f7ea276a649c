"""Where each Kafka reader stands."""

from alembic import op
from sqlalchemy import BigInteger, Column, Integer, Text

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    names = ("cluster", "consumer_group", "topic", "topic_id")
    numbers = ("next_offset", "leader_epoch", "gap_from", "reset_at", "began", "former_end", "skipped", "revision")
    op.create_table(
        "bridge_positions",
        *(Column(name, Text, primary_key=True) for name in names),
        Column("partition_id", Integer, primary_key=True, autoincrement=False),
        Column("rule", Text, nullable=False),
        *(Column(name, BigInteger, nullable=False) for name in numbers),
    )
    # The rules that 0.1.0 ran here may have receipts under its names for records. The empty name says that 0.1.0 ran at
    # all, and "*" that one of its instances died before it had named its rules.
    op.create_table("bridge_upgraded", Column("rule", Text, primary_key=True))
    op.execute(
        "INSERT INTO bridge_upgraded (rule) SELECT rule FROM bridge_workers UNION SELECT subject FROM bridge_counters "
        "UNION SELECT '' FROM bridge_instances UNION SELECT '*' FROM bridge_instances "
        "WHERE coalesce(ended, 'lost') = 'lost' AND id NOT IN (SELECT instance FROM bridge_workers)"
    )
