"""DAGs, workloads, records and the best of each slot."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "lw_dags",
        sa.Column("id", sa.String(32), primary_key=True),
        sa.Column("json", sa.Text, nullable=False),
    )
    op.create_table(
        "lw_workloads",
        sa.Column(
            "workload_key",
            sa.String(64).with_variant(sa.String(64, collation="C"), "postgresql"),
            primary_key=True,
        ),
        sa.Column("dag_id", sa.String(32), nullable=False),
    )
    op.create_table(
        "lw_records",
        sa.Column("position", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True),
        sa.Column("id", sa.String(32), nullable=False),
        sa.Column("workload_key", sa.String(64), nullable=False),
        sa.Column("target", sa.String(64), nullable=False),
        sa.Column("threads", sa.Integer, nullable=False),
        sa.Column("sizes", sa.Text, nullable=False),
        sa.Column("tier", sa.SmallInteger, nullable=False),
        sa.Column("cost", sa.Double),
        sa.Column("latency_seconds", sa.Double),
        sa.Column("drift", sa.Double, nullable=False),
        sa.Column("origin", sa.String(255), nullable=False),
        sa.Column("machine", sa.String(255), nullable=False),
        sa.Column("version", sa.String(255), nullable=False),
        sa.Column("created", sa.Double, nullable=False),
        sa.Column("dag_id", sa.String(32), nullable=False),
        sa.Column("error_json", sa.Text),
        sa.Column("schedule_json", sa.Text, nullable=False),
        sqlite_autoincrement=True,
    )
    op.create_index("lw_records_by_id", "lw_records", ["id"], unique=True)
    op.create_index("lw_records_by_key", "lw_records", ["workload_key", "position"])
    op.create_index("lw_records_by_origin", "lw_records", ["origin", "position"])
    op.create_table(
        "lw_bests",
        sa.Column("workload_key", sa.String(64), primary_key=True),
        sa.Column("target", sa.String(64), primary_key=True),
        sa.Column("threads", sa.Integer, primary_key=True),
        sa.Column("sizes", sa.Text, primary_key=True),
        sa.Column("volume", sa.Double, nullable=False),
        sa.Column("tier", sa.SmallInteger, nullable=False),
        sa.Column("cost", sa.Double, nullable=False),
        sa.Column("id", sa.String(32), nullable=False),
    )
