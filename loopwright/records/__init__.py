"""Tuning records: what was measured, where it is kept, and which schedule is the best."""

from loopwright.records.opening import (
    Records,
    default_location,
    open_records,
    open_store,
    service_url,
)
from loopwright.records.ranking import ranked
from loopwright.records.record import STATUSES, Record, Status, sizes_of
from loopwright.records.store import Imported, Store

__all__ = [
    "STATUSES",
    "Imported",
    "Record",
    "Records",
    "Status",
    "Store",
    "default_location",
    "open_records",
    "open_store",
    "ranked",
    "service_url",
    "sizes_of",
]
