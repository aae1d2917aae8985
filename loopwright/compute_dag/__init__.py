"""Tensor expressions, their index algebra, and the DAGs that kernels are made from."""

# `expr` comes first: it finishes by importing the modules that its operators call.
from loopwright.compute_dag.expr.nodes import (
    Axis,
    Const,
    Dim,
    Expr,
    Extent,
    Load,
    Op,
    Reduce,
    Sum,
    Var,
)

# isort: split
from loopwright.compute_dag.access import AccessAnalyzer
from loopwright.compute_dag.dag import ComputeDAG
from loopwright.compute_dag.expr.scalar import cast, where
from loopwright.compute_dag.tensor import Tensor, compute, dim, placeholder, reduce_axis

__all__ = [
    "AccessAnalyzer",
    "Axis",
    "ComputeDAG",
    "Const",
    "Dim",
    "Expr",
    "Extent",
    "Load",
    "Op",
    "Reduce",
    "Sum",
    "Tensor",
    "Var",
    "cast",
    "compute",
    "dim",
    "placeholder",
    "reduce_axis",
    "where",
]
