"""Sample inputs, the kernels of each model, the index of workloads, and more about each job."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.rename_table("service_plans", "service_specs")
    op.execute('ALTER TABLE service_specs RENAME COLUMN "plan" TO spec')
    op.add_column("service_jobs", sa.Column("defaulted_dims", sa.JSON))
    op.add_column("service_jobs", sa.Column("options", sa.JSON))
    op.add_column("service_jobs", sa.Column("preparation", sa.JSON))
    op.add_column("service_jobs", sa.Column("plan", sa.String(32)))
    op.create_index("ix_service_jobs_model", "service_jobs", ["model"])
    op.add_column("service_kernels", sa.Column("labels", sa.JSON))
    op.create_table(
        "service_samples",
        sa.Column("model", sa.String(64), primary_key=True),
        sa.Column("id", sa.String(64), primary_key=True),
        sa.Column("bytes", sa.BigInteger, nullable=False),
        sa.Column("summary", sa.JSON, nullable=False),
        sa.Column("created", sa.Double, nullable=False),
    )
    op.create_table(
        "service_sample_chunks",
        sa.Column("model", sa.String(64), primary_key=True),
        sa.Column("sample", sa.String(64), primary_key=True),
        sa.Column("place", sa.Integer, primary_key=True),
        sa.Column("data", sa.LargeBinary, nullable=False),
    )
    op.create_table(
        "service_catalog",
        sa.Column("number", sa.Integer, primary_key=True),
        sa.Column("workload_key", sa.String(64), nullable=False, unique=True),
        sa.Column("sort_name", sa.Text, nullable=False),
        sa.Column("words", sa.Text, nullable=False),
    )
    model_kernels = op.create_table(
        "service_model_kernels",
        sa.Column("model", sa.String(64), primary_key=True),
        sa.Column("workload_key", sa.String(64), primary_key=True),
        sa.Column("name", sa.Text),
        sa.Column("labels", sa.JSON, nullable=False),
    )
    op.create_index(
        "ix_service_model_kernels_workload_key", "service_model_kernels", ["workload_key"]
    )
    _fill(model_kernels)


def _fill(model_kernels: sa.Table) -> None:
    """The layers' names are in the model alone, so they come with its next job or upload."""
    connection = op.get_bind()
    models = sa.table("service_models", sa.column("id"), sa.column("summary", sa.JSON))
    for model, summary in connection.execute(sa.select(models)).all():
        for key in set(summary["workload_keys"]):
            row = {"model": model, "workload_key": key, "labels": {}}
            connection.execute(sa.insert(model_kernels), row)
    jobs = sa.table("service_jobs", sa.column("id"), sa.column("options", sa.JSON))
    specs = sa.table("service_specs", sa.column("job"), sa.column("spec", sa.JSON))
    for job in connection.scalars(sa.select(specs.c.job)).all():
        spec = connection.scalar(sa.select(specs.c.spec).where(specs.c.job == job))
        options = {"winograd": spec.get("winograd", True)}
        connection.execute(sa.update(jobs).where(jobs.c.id == job).values(options=options))
