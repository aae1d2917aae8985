"""The Python form of a value of an algebraic data type."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class DataValue:
    """What a model takes and returns for a list or a tree: a constructor's name and its fields."""

    constructor: str
    fields: tuple[Any, ...] = ()

    def __repr__(self) -> str:
        # One level only: a list may be a million cells deep.
        shown = (
            f"{field.constructor}{'(...)' if field.fields else '()'}"
            if isinstance(field, DataValue)
            else repr(field)
            for field in self.fields
        )
        return f"{self.constructor}({', '.join(shown)})"
