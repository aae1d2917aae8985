"""Runs a module with NumPy, before or after fusion: slow, and independent of code generation."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from loopwright.compute_dag import ComputeDAG, Expr, Extent
from loopwright.compute_dag.evaluate import evaluate, evaluate_expr, size_of
from loopwright.errors import ShapeError, UnsupportedError
from loopwright.graph import ir
from loopwright.graph.ir import Block, Node
from loopwright.graph.ir.types import DataType, TupleType, tensors_of
from loopwright.runtime.values import DataValue

Env = ChainMap[Any, Any]


@dataclass
class _Closure:
    function: ir.Function
    env: Env


class Reference:
    """Calls nest on Python's stack, and routines are not run."""

    def __init__(self, module: ir.Module) -> None:
        self.module = module
        self.states: dict[ir.State, np.ndarray] = {}

    def __call__(self, *inputs: Any) -> Any:
        return self._block(self.module.main.body, inputs, ChainMap())

    def _block(self, block: Block, args: Sequence[Any], outer: Env) -> Any:
        env = outer.new_child(dict(zip(block.parameters, args, strict=True)))
        for node in block.nodes:
            value = self._run(node, [self._value(arg, env) for arg in node.args], env)
            env[node.binds[0] if node.binds else node] = value
        return self._value(block.result, env)

    def _value(self, node: Node, env: Env) -> Any:
        if isinstance(node, ir.Function):
            return _Closure(node, env)
        return node.array if isinstance(node, ir.Constant) else env[node]

    def _run(self, node: Node, args: list[Any], env: Env) -> Any:
        match node:
            case ir.Apply() | ir.KernelCall():
                return _compute(node, args, env)
            case ir.View():
                return args[0].reshape([_scalar(extent, env) for extent in node.shape])
            case ir.Check():
                if not _scalar(node.condition, env):
                    message = node.message
                    for value in node.values:
                        message = message.replace("{}", str(_scalar(value, env)), 1)
                    raise ShapeError(message)
                return ()
            case ir.Define():
                return _scalar(node.value, env)
            case ir.Measure():
                return args[0].shape[node.axis]
            case ir.Read():
                return min(max(node.sign * int(args[0].flat[node.position]), 0), 2**63 - 1)
            case ir.Tuple():
                return tuple(args)
            case ir.Field():
                return args[0][node.position]
            case ir.If():
                taken = node.then if _scalar(node.condition, env) else node.otherwise
                return self._block(taken, (), env)
            case ir.Call():
                return self._block(args[0].function.body, args[1:], args[0].env)
            case ir.Construct():
                return DataValue(node.constructor.name, tuple(args))
            case ir.Match(args=[Node(type=DataType() as data_type)]):
                return self._block(
                    node.cases[data_type[args[0].constructor].tag], args[0].fields, env
                )
            case ir.Fetch():
                return self.states.get(node.state, node.state.initial)
            case ir.Assign():
                self.states[node.state] = args[0]
                return ()
            case ir.OnDevice() | ir.DeviceCopy():
                return args[0]
        raise UnsupportedError(f"NumPy cannot run {node!r}; compile the module instead")


def _scalar(e: Extent, env: Env) -> int:
    return int(evaluate_expr(e, env)) if isinstance(e, Expr) else e


def _compute(node: ir.Apply | ir.KernelCall, args: list[Any], env: Env) -> Any:
    if isinstance(node, ir.KernelCall):
        dag, outputs = node.kernel.dag, node.kernel.dag.outputs
        sizes = {d.name: _scalar(e, env) for d, e in zip(dag.dims, node.sizes, strict=True)}
        shapes = [[size_of(extent, sizes) for extent in t.shape] for t in dag.inputs]
        args = list(map(np.reshape, args, shapes))
    elif node.computation.routine is not None:
        raise UnsupportedError(f"NumPy cannot run {node.op.name}; compile the module instead")
    else:
        outputs = node.computation.outputs
        computed = dict.fromkeys(t for t in outputs if t.body is not None)
        dag = ComputeDAG([*node.computation.inputs, *computed], stray_reads="check")
        sizes = {dim.name: env[dim] for dim in dag.dims}
    values = dict(zip(dag.tensors[: len(args)], args, strict=True))
    values.update(zip(dag.outputs, evaluate(dag, args, sizes), strict=True))
    results = [
        values[output].reshape([_scalar(extent, env) for extent in type_.shape])
        for output, type_ in zip(outputs, tensors_of(node.type), strict=True)
    ]
    return tuple(results) if isinstance(node.type, TupleType) else results[0]
