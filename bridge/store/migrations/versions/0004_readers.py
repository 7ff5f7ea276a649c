"""The configs that instances run, and which of their rules reads each queue's rows."""

import sqlalchemy as sa
from alembic import op
from sqlalchemy import BigInteger, Column, Integer, Text

revision = "0004"
down_revision = "0003"

SERIAL = BigInteger().with_variant(Integer(), "sqlite")


def upgrade() -> None:
    op.create_table(
        "bridge_configs",
        Column("id", SERIAL, sa.Identity(), primary_key=True),
        Column("instance", Text, nullable=False),
        Column("registered_at", BigInteger, nullable=False),
        Column("summary", Text, nullable=False),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "bridge_readers",
        Column("id", SERIAL, sa.Identity(), primary_key=True),
        Column("instance", Text),
        Column("rule_id", Text, nullable=False),
        Column("profile", Text, nullable=False),
        sqlite_autoincrement=True,
    )
