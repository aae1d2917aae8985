"""Folds what surrounds a matmul or a convolution into it: scales, biases and zero padding."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from loopwright.graph import ir
from loopwright.graph.ir import Node
from loopwright.graph.ops.windows import Layout
from loopwright.graph.passes.matching import Matcher, applied, either_way, number, reapply
from loopwright.graph.tracing.base_operator import is_apply
from loopwright.graph.tracing.builder import array_of, constant, holds

_LARGEST_COPY = 1 << 24  # elements; larger weights may double as an embedding table
_LARGEST_SCALE = 2.0**16  # a larger scale could overflow the terms of a sum that cancels
_LARGEST_BIAS = 2.0**8  # a larger bias may cancel the sum, and folding would lose digits


@dataclass(frozen=True, slots=True)
class _Affine:
    """anchor * scale + bias, in `steps` operators."""

    anchor: ir.Apply
    scale: np.ndarray
    bias: np.ndarray
    steps: int = 0


class FoldIntoWeights(Matcher):
    def __init__(self, module: ir.Module) -> None:
        super().__init__(module)
        self.chains: dict[Node, _Affine] = {}

    def replace(self, old: ir.Apply) -> Node | None:
        if is_apply(old, "matmul", "conv", "conv_transpose"):
            if self._owns_weights(old):
                self.chains[old] = _Affine(old, np.ones(()), np.zeros(()))
            return self._with_padding(old) if is_apply(old, "conv") else self._in_place(old)
        if (chain := self._extended(old)) is None:
            return None
        self.chains[old] = chain
        user = self.sole_user(old)
        if user is not None and self._extended(user) is not None:
            return None
        return self._folded(chain)

    def _owns_weights(self, anchor: ir.Apply) -> bool:
        weight = array_of(anchor.args[1])
        if weight is None or weight.ndim < 2 or weight.dtype not in ("float32", "float64"):
            return False
        return weight.size <= _LARGEST_COPY and len(self.users[anchor.args[1]]) == 1

    def _extended(self, node: ir.Apply) -> _Affine | None:
        """The chain that ends at a node, if the node applies one constant to each channel."""
        options = [*either_way(node, "add"), *either_way(node, "multiply")]
        options += [(node.args[0], node.args[1])] if is_apply(node, "subtract", "divide") else []
        for x, other in options:
            chain, value = self.chains.get(x), array_of(other)
            if chain is None or value is None or self.sole_user(x) is None or x.type != node.type:
                continue
            channel = _channel_axis(chain.anchor) - x.ndim
            if value.size != 1 and (value.ndim < -channel or value.shape[channel] != value.size):
                continue
            value = value.astype("float64").ravel()
            if not np.isfinite(value).all():
                continue
            if is_apply(node, "add", "subtract"):
                bias = chain.bias + (value if is_apply(node, "add") else -value)
                return _Affine(chain.anchor, chain.scale, bias, chain.steps + 1)
            if value.all():  # zero times an infinite sum is NaN
                value = value if is_apply(node, "multiply") else 1 / value
                return _Affine(
                    chain.anchor, chain.scale * value, chain.bias * value, chain.steps + 1
                )
        return None

    def _folded(self, chain: _Affine) -> Node | None:
        anchor, unscaled = self.new(chain.anchor), bool((chain.scale == 1).all())
        if not isinstance(anchor, ir.Apply) or (unscaled and chain.steps == 1):
            return None
        weight = array_of(anchor.args[1])
        assert weight is not None
        with np.errstate(all="ignore"):
            bias = chain.bias.astype(anchor.dtype)
            changed = weight if unscaled else _scale_outputs(anchor, weight, chain.scale)
        in_range = np.isfinite(changed).all() and np.isfinite(bias).all()
        if not in_range or np.abs(chain.scale).max(initial=0) > _LARGEST_SCALE:
            return None
        if np.abs(bias).max(initial=0) > _LARGEST_BIAS:
            return None
        if not unscaled and _loses_digits(weight, changed, chain.scale):
            return None
        changed.flags.writeable = False
        result = reapply(anchor, [anchor.args[0], constant(changed)])
        trailing = result.ndim - 1 - _channel_axis(anchor)
        return result + constant(bias.reshape(-1, *[1] * trailing)) if bias.any() else result

    def _with_padding(self, conv: ir.Apply) -> Node | None:
        """A convolution that pads for itself, in place of an operator that adds zeros."""
        pad = applied(self.new(conv.args[0]), "pad")
        if pad is None or pad.attrs["mode"] != "constant" or number(pad.args[1]) != 0:
            return None
        if conv.attrs["fill"]:
            return None
        layout = Layout(conv.attrs["channels_last"])
        sides = [layout.split(pad.attrs[side]) for side in ("before", "after")]
        added = [width for _, _, space in sides for width in space]
        if any(side[:2] != (0, 0) for side in sides) or not all(holds(w >= 0) for w in added):
            return None
        own = conv.attrs["pads"] or [0] * len(added)
        pads = [a + b for a, b in zip(own, added, strict=True)]
        return reapply(conv, [pad.args[0], self.new(conv.args[1])], pads=pads)

    def _in_place(self, product: ir.Apply) -> Node | None:
        """A matmul by the transpose of a stored matrix reads that matrix, and not a copy of it."""
        weight = array_of(product.args[1])
        if not is_apply(product, "matmul") or weight is None or weight.ndim != 2:
            return None
        if weight.flags.c_contiguous or not weight.T.flags.c_contiguous:
            return None
        args = [self.new(product.args[0]), constant(weight.T)]
        return reapply(product, args, transpose_b=not product.attrs["transpose_b"])


def _loses_digits(weight: np.ndarray, scaled: np.ndarray, scale: np.ndarray) -> bool:
    """Whether the scale is subnormal or zero, or would make a normal weight so."""
    tiny = np.finfo(weight.dtype).smallest_normal
    shrunk = (np.abs(scaled) < tiny) & ((np.abs(weight) >= tiny) | ((scaled == 0) & (weight != 0)))
    return bool(shrunk.any() or (np.abs(scale) < tiny).any())


def _channel_axis(anchor: ir.Apply) -> int:
    return anchor.ndim - 1 if anchor.attrs.get("channels_last", True) else 1


def _scale_outputs(anchor: ir.Apply, weight: np.ndarray, scale: np.ndarray) -> np.ndarray:
    scale = scale.astype(weight.dtype)
    taps = [1] * (weight.ndim - 2)
    if scale.size == 1:
        scale = scale.reshape(())
    elif is_apply(anchor, "conv"):
        scale = scale.reshape(-1, 1, *taps)
    elif is_apply(anchor, "conv_transpose"):
        groups = anchor.attrs["groups"]
        scale = scale.reshape(groups, -1, *taps).repeat(weight.shape[0] // groups, axis=0)
    elif anchor.attrs["transpose_b"]:
        scale = scale[:, None]
    return np.asarray(weight * scale)
