"""Jobs with their kernels, lanes and curves; workers; uploaded models."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "service_jobs",
        sa.Column("number", sa.Integer, primary_key=True),
        sa.Column("id", sa.String(32), nullable=False, unique=True),
        sa.Column("idempotency_key", sa.String(255), unique=True),
        sa.Column("request_hash", sa.String(64), nullable=False),
        sa.Column("revision", sa.Integer, nullable=False),
        sa.Column("title", sa.Text, nullable=False),
        sa.Column("model", sa.String(64)),
        sa.Column("target", sa.String(64), nullable=False),
        sa.Column("threads", sa.Integer),
        sa.Column("priority", sa.Integer, nullable=False),
        sa.Column("dims", sa.JSON, nullable=False),
        sa.Column("seconds_limit", sa.Double),
        sa.Column("trials_limit", sa.Integer),
        sa.Column("state", sa.String(16), nullable=False),
        sa.Column("error", sa.Text),
        sa.Column("seconds", sa.Double, nullable=False),
        sa.Column("trials", sa.Integer, nullable=False),
        sa.Column("created", sa.Double, nullable=False),
        sa.Column("started", sa.Double),
        sa.Column("finished", sa.Double),
    )
    op.create_index("service_jobs_by_state", "service_jobs", ["state", "number"])
    op.create_table(
        "service_plans",
        sa.Column("job", sa.String(32), primary_key=True),
        sa.Column("plan", sa.JSON, nullable=False),
    )
    op.create_table(
        "service_kernels",
        sa.Column("job", sa.String(32), primary_key=True),
        sa.Column("place", sa.Integer, primary_key=True),
        sa.Column("workload_key", sa.String(64), nullable=False),
        sa.Column("name", sa.Text, nullable=False),
        sa.Column("timings", sa.JSON, nullable=False),
        sa.Column("trials", sa.Integer, nullable=False),
        sa.Column("rounds", sa.Integer, nullable=False),
        sa.Column("deaths", sa.Integer, nullable=False),
        sa.Column("settled", sa.Boolean, nullable=False),
        sa.Column("lane", sa.String(40)),
        sa.Column("error", sa.Text),
    )
    op.create_index("ix_service_kernels_workload_key", "service_kernels", ["workload_key"])
    op.create_table(
        "service_lanes",
        sa.Column("id", sa.String(40), primary_key=True),
        sa.Column("job", sa.String(32), nullable=False),
        sa.Column("closed", sa.Boolean, nullable=False),
        sa.Column("worker", sa.String(128)),
        sa.Column("round", sa.String(32)),
        sa.Column("seconds_granted", sa.Double, nullable=False),
        sa.Column("seconds_used", sa.Double, nullable=False),
        sa.Column("trials_granted", sa.Integer, nullable=False),
        sa.Column("trials_used", sa.Integer, nullable=False),
    )
    op.create_index("ix_service_lanes_job", "service_lanes", ["job"])
    op.create_index("ix_service_lanes_worker", "service_lanes", ["worker"])
    op.create_table(
        "service_points",
        sa.Column("job", sa.String(32), primary_key=True),
        sa.Column("revision", sa.Integer, primary_key=True),
        sa.Column("seconds", sa.Double, nullable=False),
        sa.Column("trials", sa.Integer, nullable=False),
        sa.Column("speedup", sa.Double, nullable=False),
    )
    op.create_table(
        "service_workers",
        sa.Column("id", sa.String(128), primary_key=True),
        sa.Column("machine", sa.String(255), nullable=False),
        sa.Column("pid", sa.Integer, nullable=False),
        sa.Column("target", sa.String(64), nullable=False),
        sa.Column("threads", sa.Integer, nullable=False),
        sa.Column("version", sa.String(32), nullable=False),
        sa.Column("started", sa.Double, nullable=False),
        sa.Column("heartbeat", sa.Double, nullable=False),
    )
    op.create_table(
        "service_peaks",
        sa.Column("target", sa.String(64), primary_key=True),
        sa.Column("core_flops", sa.Double, nullable=False),
    )
    op.create_table(
        "service_models",
        sa.Column("id", sa.String(64), primary_key=True),
        sa.Column("bytes", sa.BigInteger, nullable=False),
        sa.Column("summary", sa.JSON, nullable=False),
        sa.Column("created", sa.Double, nullable=False),
    )
    op.create_table(
        "service_model_chunks",
        sa.Column("model", sa.String(64), primary_key=True),
        sa.Column("place", sa.Integer, primary_key=True),
        sa.Column("data", sa.LargeBinary, nullable=False),
    )
