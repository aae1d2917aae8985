"""Plans."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.create_table(
        "lw_plans",
        sa.Column("id", sa.String(32), primary_key=True),
        sa.Column("model", sa.String(32), nullable=False),
        sa.Column("target", sa.String(64), nullable=False),
        sa.Column("origin", sa.String(255), nullable=False),
        sa.Column("machine", sa.String(255), nullable=False),
        sa.Column("json", sa.Text, nullable=False),
    )
    op.create_index("lw_plans_by_model", "lw_plans", ["model"])
