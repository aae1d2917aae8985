"""The order of a slot's records, once those that a later timing refuted are left out."""

from collections.abc import Iterable

from loopwright.records.record import Record


def refuted(records: Iterable[Record]) -> set[Record]:
    """The records that another one of their slot refutes."""
    listed = list(records)
    named = {(record.slot, other) for record in listed for other in record.refutes}
    return {record for record in listed if named and (record.slot, record.id) in named}


def ranked(records: Iterable[Record]) -> list[Record]:
    """The records that may be a best, by slot, and in each slot the best first."""
    listed = list(records)
    trusted = {record for record in listed if record.is_trusted} - refuted(listed)
    return sorted(trusted, key=lambda record: (record.slot, record.rank))


def bests_of(records: Iterable[Record]) -> list[Record]:
    """The best of each slot, sorted by slot."""
    found: dict[object, Record] = {}
    for record in ranked(records):
        found.setdefault(record.slot, record)
    return list(found.values())
