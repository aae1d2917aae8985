"""Value numbering and hoisting while emitting, in place of LLVM's slower GVN and LICM passes."""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from loopwright.lowering.llvm.text import CountedLoop, FunctionText, Lines, ModuleText, Value

_REGISTERS = re.compile(r"%v\d+")


@dataclass(slots=True)
class _Scope:
    preheader: Lines | None = None  # set in the scope that comes just before a loop's body
    is_branch: bool = False
    written: frozenset[Hashable] | None = None  # set in a loop body that nothing has left early
    values: dict[Hashable, Value] = field(default_factory=dict)
    addresses: dict[Hashable, tuple[Value, int]] = field(default_factory=dict)


class ScopedText(FunctionText):
    """Each pure instruction is emitted once, before the outermost loop that does not affect it."""

    def __init__(
        self, module: ModuleText, name: str, parameters: Sequence[str], linkage: str
    ) -> None:
        super().__init__(module, name, "i32", parameters, linkage)
        module.functions.append(self)
        self._scopes = [_Scope()]
        self._depths: dict[str, int] = {}
        self._versions: dict[Hashable, int] = {}

    def emit(self, type_: str, instruction: str) -> Value:
        value = super().emit(type_, instruction)
        self._depths[value.ref] = len(self._scopes) - 1
        return value

    def depth_of(self, value: Value) -> int:
        return self._depths.get(value.ref, 0)

    def pure(self, type_: str, instruction: str) -> Value:
        if (known := self._find(instruction)) is not None:
            return known
        needed = self._operand_depth(instruction)
        home = len(self._scopes) - 1
        for depth in range(home, needed, -1):
            if self._scopes[depth].is_branch:
                break  # hoisting from a branch would make every path pay for it
            if self._scopes[depth].preheader is not None:
                home = depth
        return self._place(instruction, type_, instruction, home)

    def read(self, type_: str, instruction: str, memory: Hashable) -> Value:
        """A load. It can leave the innermost loop only, and only if that always makes it."""
        key = (instruction, self._versions.get(memory, 0))
        if (known := self._find(key)) is not None:
            return known
        home = len(self._scopes) - 1
        written = self._scopes[home].written
        if (
            written is not None
            and memory not in written
            and self._operand_depth(instruction) < home
        ):
            home -= 1
        return self._place(key, type_, instruction, home)

    def recall(self, key: Hashable) -> tuple[Value, int] | None:
        """What `keep` was given, if its pointer can be used here."""
        for scope in reversed(self._scopes):
            if (known := scope.addresses.get(key)) is not None:
                return known
        return None

    def keep(self, key: Hashable, pointer: Value, offset: int) -> tuple[Value, int]:
        self._scopes[self.depth_of(pointer)].addresses[key] = pointer, offset
        return pointer, offset

    def wrote(self, memory: Hashable) -> None:
        self._versions[memory] = self._versions.get(memory, 0) + 1

    def first_time(self, key: Hashable) -> bool:
        """Whether no code that must have run before here has claimed this key."""
        if self._find(key) is not None:
            return False
        self._scopes[-1].values[key] = Value("void", "")
        return True

    def may_leave(self) -> None:
        """What follows might not run, so its loads must stay in their loops."""
        for scope in self._scopes:
            scope.written = None

    @contextmanager
    def region(self) -> Iterator[None]:
        """Code that runs conditionally: its values are not available afterwards."""
        self._scopes.append(_Scope(is_branch=True))
        yield
        self._scopes.pop()

    def either(self, condition: Value, *sides: Callable[[], object]) -> None:
        """A branch. The two `sides` emit what runs if the condition holds, and if it does not."""
        labels, join = (self.fresh(), self.fresh()), self.fresh()
        self.branch(condition, *labels)
        for label, side in zip(labels, sides, strict=True):
            self.start(label)
            with self.region():
                side()
            self.jump(join)
        self.start(join)

    @contextmanager
    def counted(
        self, begin: Value, end: Value, written: frozenset[Hashable]
    ) -> Iterator[CountedLoop]:
        for memory in written:
            self.wrote(memory)
        with self.loop(begin, end) as loop:
            self._scopes += [_Scope(preheader=loop.preheader), _Scope(written=written)]
            self._depths[loop.counter.ref] = len(self._scopes) - 1
            yield loop
            del self._scopes[-2:]

    def _operand_depth(self, instruction: str) -> int:
        return max([self._depths.get(ref, 0) for ref in _REGISTERS.findall(instruction)], default=0)

    def _find(self, key: Hashable) -> Value | None:
        for scope in reversed(self._scopes):
            if key in scope.values:
                return scope.values[key]
        return None

    def _place(self, key: Hashable, type_: str, instruction: str, home: int) -> Value:
        scope = self._scopes[home]
        if scope.preheader is None:
            value = self.emit(type_, instruction)
        else:
            value = Value(type_, self.fresh("%v"))
            scope.preheader.append(f"  {value.ref} = {instruction}")
            self._depths[value.ref] = home
            self.size += 1
        scope.values[key] = value
        return value
