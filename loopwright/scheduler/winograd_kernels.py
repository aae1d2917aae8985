"""The kernels of a model that may use Winograd, judged at every place that calls them."""

from __future__ import annotations

from collections.abc import Iterable

from loopwright.compute_dag import Tensor
from loopwright.graph import ir
from loopwright.graph.ir.traversal import functions_of, nodes_in, users_of
from loopwright.graph.ir.types import TupleType
from loopwright.scheduler.rules.winograd_safety import Constants, noisy_outputs, spread_noise

# A value that noise has reached: a node, and for a tuple, which of its fields.
_Noisy = tuple[ir.Node, int | None]


def winograd_kernels(prepared: ir.Module) -> set[str]:
    """Their workload keys."""
    readers = _Readers(prepared)
    verdicts: dict[str, bool] = {}
    for function in functions_of(prepared):
        for call in nodes_in(function.body):
            if isinstance(call, ir.KernelCall) and verdicts.get(call.kernel.dag.workload_key, True):
                outputs = noisy_outputs(call.kernel.dag, _constants(call))
                safe = outputs is not None and readers.tolerate(_values(call, outputs))
                verdicts[call.kernel.dag.workload_key] = safe
    return {key for key, safe in verdicts.items() if safe}


def _constants(call: ir.KernelCall) -> Constants:
    pairs = zip(call.kernel.dag.inputs, call.args, strict=True)
    return {
        tensor: arg.array.reshape(tensor.shape)  # type: ignore[arg-type]
        for tensor, arg in pairs
        if tensor.constant and isinstance(arg, ir.Constant)
    }


def _values(call: ir.KernelCall, outputs: Iterable[Tensor]) -> list[_Noisy]:
    if not isinstance(call.type, TupleType):
        return [(call, None) for _ in outputs]
    return [(call, call.kernel.dag.outputs.index(tensor)) for tensor in outputs]


class _Readers:
    def __init__(self, prepared: ir.Module) -> None:
        self._users, self._main = users_of(prepared), prepared.main.body
        self._tolerant: set[_Noisy] = set()

    def tolerate(self, values: list[_Noisy]) -> bool:
        """Whether nothing that the values reach magnifies their noise."""
        seen, pending = set(values), list(values)
        while pending:
            if (value := pending.pop()) in self._tolerant:
                continue
            for user in self._users[value[0]]:
                if (reached := self._through(user, *value)) is None:
                    return False
                pending += [new for new in reached if new not in seen]
                seen.update(reached)
        self._tolerant |= seen
        return True

    def _through(
        self, user: ir.Node | ir.Block, node: ir.Node, field: int | None
    ) -> list[_Noisy] | None:
        """What one user passes the noise on to; None if it may magnify it."""
        if user is self._main or isinstance(user, ir.Measure):
            return []
        if isinstance(user, ir.Field):
            return [(user, None)] if field in (None, user.position) else []
        if isinstance(user, ir.View | ir.Tuple | ir.OnDevice | ir.DeviceCopy):
            return [(user, None)]
        if not isinstance(user, ir.KernelCall):
            return None  # a sort, a branch or a loop, which is not followed
        dag = user.kernel.dag
        sources = [tensor for tensor, arg in zip(dag.inputs, user.args, strict=True) if arg is node]
        outputs = spread_noise(dag, sources, _constants(user))
        return None if outputs is None else _values(user, outputs)
