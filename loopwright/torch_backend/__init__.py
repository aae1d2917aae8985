"""`torch.compile(module, backend="loopwright")`. PyTorch finds `backend` by its entry point."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from functorch.compile import make_boxed_func
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch.autograd import forward_ad
from torch.utils import _pytree as pytree

from loopwright.api import opening
from loopwright.errors import InputError, suggest
from loopwright.frontend.torch.decompositions import decompositions
from loopwright.frontend.torch.importer import traced
from loopwright.frontend.torch.partition import Partition, Region
from loopwright.frontend.torch.sizes import symbols_in
from loopwright.torch_backend.regions import CompiledRegion, warn_once

__all__ = ["backend"]

_GRADIENTS = (
    "a graph runs in PyTorch, because it has to record gradients. For inference, call the model "
    "under torch.no_grad() or torch.inference_mode()"
)


def backend(
    graph: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """Compile one of Dynamo's graphs. `options` are those of `lw.compile`; `mode` is Inductor's,
    and changes nothing."""
    settings = _checked(options or {})
    if _records_gradients(graph):
        warn_once(_GRADIENTS)
        return graph.forward  # type: ignore[no-any-return]
    # AOTAutograd makes the graph functional, and replays its writes to inputs after each call.
    compiled = aot_autograd(
        inference_compiler=partial(_compile, settings),
        fw_compiler=_leave_to_pytorch,
        decompositions=decompositions(),
    )(graph, example_inputs)

    def run(*inputs: Any) -> Any:
        carries_tangents = forward_ad._current_level >= 0
        return graph.forward(*inputs) if carries_tangents else compiled(*inputs)

    return run


def _checked(options: Mapping[str, Any]) -> dict[str, Any]:
    known = [n for n in inspect.signature(opening.compile).parameters if n not in ("model", "dims")]
    for name in options:
        if name not in known:
            raise InputError(f"the back end has no option {name!r}; {suggest(name, known)}")
    return dict(options)


def _records_gradients(graph: fx.GraphModule) -> bool:
    computed = [n.meta.get("example_value") for n in graph.graph.nodes if n.op != "placeholder"]
    tensors = [value for value in pytree.tree_leaves(computed) if isinstance(value, torch.Tensor)]
    return any(tensor.grad_fn is not None for tensor in tensors)


def _leave_to_pytorch(module: fx.GraphModule, example_inputs: Sequence[Any]) -> Any:
    warn_once(_GRADIENTS)
    return make_boxed_func(module.forward)


def _compile(settings: dict[str, Any], module: fx.GraphModule, example_inputs: Any) -> Any:
    """The graph, with a call of a `CompiledRegion` in place of each region."""
    module.graph.eliminate_dead_code()
    partition, weights = Partition(module.graph), _weights_of(module)
    for reason in partition.reasons:
        warn_once(f"an operator runs in PyTorch. {reason}")
    graph, copies = fx.Graph(), {}

    def copy_of(node: fx.Node) -> fx.Node:
        """A view is copied when it is first needed."""
        if node not in copies:
            copies[node] = graph.node_copy(node, copy_of)
        return copies[node]

    for place, step in enumerate(partition.steps):
        if isinstance(step, Region):
            region = CompiledRegion(step, weights, settings)
            module.add_module(name := f"region{place}", region)
            call = graph.call_module(name, tuple(map(copy_of, region.arguments)))
            for position, output in enumerate(step.outputs):
                copies[output] = graph.call_function(operator.getitem, (call, position))
        else:
            copy_of(step)
    return make_boxed_func(fx.GraphModule(module, graph).forward)


def _weights_of(module: fx.GraphModule) -> set[fx.Node]:
    """The parameters, buffers and constants that the graph itself does not update."""
    facts = torch._guards.TracingContext.get().fw_metadata
    inputs = module.graph.find_nodes(op="placeholder")[len(facts.tokens) :]
    weights = {node for node in module.graph.nodes if node.op == "get_attr"}
    if len(inputs) == len(facts.input_info):  # not so if tensor subclasses were taken apart
        static = facts.static_input_indices
        weights |= {inputs[i] for i in static if not facts.input_info[i].mutates_data}
    return {n for n in weights if isinstance(traced(n), torch.Tensor) and not symbols_in(traced(n))}
