"""Running one region of a graph, with code that is compiled for the weights of the call.

Packing and folding need the weights as constants, so a region has a *frozen* model for each
instance of a module. Freezing takes seconds. Where weights keep changing, a *general* model takes
them as inputs, until they have been left alone for a while.
"""

from __future__ import annotations

import logging
import weakref
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx

from loopwright.api import opening
from loopwright.errors import ShapeError, UnsupportedError
from loopwright.frontend.torch.importer import Importer, dim_name, is_number, traced
from loopwright.frontend.torch.partition import Region, import_region
from loopwright.frontend.torch.sizes import expression_of
from loopwright.frontend.torch.tensors import borrow_array, copy_array, memory_order
from loopwright.graph import ir, ops
from loopwright.graph.estimates import named_dims
from loopwright.system.forking import Lock
from loopwright.torch_backend.watching import Watch, digests
from loopwright.vm.model import Model

log = logging.getLogger("loopwright.torch_backend")

#: A frozen model that serves fewer calls was not worth compiling.
WORTHWHILE_CALLS = 50
#: After that has happened so often, weights are frozen only once they have served as many calls.
MAX_WASTED = 2

_SHARED_MEMORY = (
    "some weights are read anew on each call, which is slower, because they share memory with "
    "NumPy or another process. Give the module copies: parameter.data = parameter.data.clone()"
)


@cache
def warn_once(message: str) -> None:
    log.warning("loopwright: %s", message)


@dataclass
class _Instance:
    """The weights of one instance of a module, from one change to the next."""

    watch: Watch
    references: list[weakref.ref[Tensor]]
    calls: int = 0
    frozen: _Version | None = None
    digests: dict[int, bytes] = field(default_factory=dict)


@dataclass(frozen=True)
class _Version:
    model: Model
    fed: list[int]  # the positions of the arguments that the model takes


class CompiledRegion(torch.nn.Module):  # type: ignore[misc]
    """Takes the values of `arguments`, and returns the region's outputs."""

    def __init__(
        self, region: Region, weights: Collection[fx.Node], settings: Mapping[str, Any]
    ) -> None:
        super().__init__()
        own = [node for node in region.inputs if node in weights]
        read = [source for node in region.nodes for source in node.all_input_nodes]
        # The model computes these numbers itself, but PyTorch needs them to run the region.
        numbers = filter(is_number, read)
        self.arguments = list(dict.fromkeys([*own, *region.inputs, *numbers]))
        self._region, self._settings, self._weight_count = region, settings, len(own)
        self._orders = [memory_order(traced(node)) for node in region.outputs]
        self._inverses = [
            None if list(order) == sorted(order) else np.argsort(order).tolist()
            for order in self._orders
        ]
        self._instances: dict[tuple[int, ...], _Instance] = {}
        self._general: _Version | None = None
        self._wasted, self._refused, self._lock = 0, False, Lock()

    def forward(self, *values: Any) -> Sequence[Tensor]:
        if (version := self._version_for(values)) is None:
            return self._run_in_pytorch(values)
        fed = (values[place] for place in version.fed)
        arrays = [borrow_array(value) if isinstance(value, Tensor) else value for value in fed]
        try:
            results = version.model.run(arrays)
        except ShapeError:  # such as an index out of range, for which PyTorch has its own error
            return self._run_in_pytorch(values)
        return [
            tensor if inverse is None else tensor.permute(inverse)
            for tensor, inverse in zip(map(torch.from_numpy, results), self._inverses, strict=True)
        ]

    def _run_in_pytorch(self, values: Sequence[Any]) -> list[Tensor]:
        known = dict(zip(self.arguments, values, strict=True))
        for node in self._region.nodes:
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), known.__getitem__)
            known[node] = node.target(*args, **kwargs)
        return [known[node] for node in self._region.outputs]

    def _version_for(self, values: Sequence[Any]) -> _Version | None:
        """None if the region cannot be compiled after all."""
        with self._lock:
            if self._refused:
                return None
            try:
                return self._frozen(values) or self._general_version(values)
            except (UnsupportedError, ShapeError) as error:
                warn_once(f"a part of a graph runs in PyTorch: {error}")
                self._refused = True
                return None

    def _general_version(self, values: Sequence[Any]) -> _Version:
        self._general = self._general or self._compile(values, ())
        return self._general

    def _frozen(self, values: Sequence[Any]) -> _Version | None:
        if not (weights := values[: self._weight_count]):
            return None
        instance = self._instance_of(weights)
        instance.calls += 1
        is_due = self._wasted < MAX_WASTED or instance.calls > WORTHWHILE_CALLS
        if instance.frozen is None and is_due:
            places = instance.watch.places
            if len(places) < len(weights):
                warn_once(_SHARED_MEMORY)
            instance.digests = digests(weights, places)
            instance.frozen, instance.calls = self._compile(values, places), 1
        return instance.frozen

    def _instance_of(self, weights: Sequence[Tensor]) -> _Instance:
        key = tuple(map(id, weights))
        if (instance := self._instances.get(key)) is not None:
            if instance.watch.is_quiet(weights):
                return instance
            watch = Watch(weights)
            if instance.frozen and digests(weights, watch.places) == instance.digests:
                instance.watch = watch
                return instance
            self._forget(key)
        else:
            watch = Watch(weights)
        references = [weakref.ref(weight, lambda _: self._forget(key)) for weight in weights]
        instance = self._instances[key] = _Instance(watch, references)
        return instance

    def _forget(self, key: tuple[int, ...]) -> None:
        instance = self._instances.pop(key, None)
        if instance is not None and instance.frozen is not None:
            self._wasted = self._wasted + 1 if instance.calls < WORTHWHILE_CALLS else 0

    def _compile(self, values: Sequence[Any], frozen: Collection[int]) -> _Version:
        constants = {self.arguments[place]: copy_array(values[place]) for place in frozen}
        module = import_region(self._region, self._results, constants)
        fed = [self.arguments.index(node) for node in self._region.inputs if node not in constants]
        del constants
        sizes, names = self._sizes_in(values), named_dims(module)
        settings = {"threads": torch.get_num_threads(), **self._settings}
        dims = {name: size for name, size in sizes.items() if name in names and size}
        return _Version(opening.compile(module, dims=dims or None, **settings), fed)

    def _results(self, importer: Importer) -> list[ir.Node]:
        """Each output is laid out as PyTorch's would be, since later views depend on that."""
        outputs = map(importer.value, self._region.outputs)
        return [ops.transpose(*pair) for pair in zip(outputs, self._orders, strict=True)]

    def _sizes_in(self, values: Sequence[Any]) -> dict[str, int]:
        """The size of each dynamic dimension in this call. Schedules are chosen for these."""
        return {
            dim_name(expression, {}): size
            for node, value in zip(self.arguments, values, strict=True)
            if isinstance(value, Tensor)
            for expression, size in zip(
                map(expression_of, traced(node).shape), value.shape, strict=True
            )
            if not isinstance(expression, int)
        }
