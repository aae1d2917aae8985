"""Operators with no converter, which PyTorch can write in terms of those that have one.

None of them is random: spelled out, a random operator would draw other numbers than in eager mode.
"""

from __future__ import annotations

from typing import Any

import torch
from torch._decomp import get_decompositions

_NAMES = """
    addcdiv addcmul addmv addr aminmax celu channel_shuffle count_nonzero deg2rad diag_embed eye
    frac glu hardshrink heaviside im2col index_add index_fill isneginf isposinf lerp linspace
    log_sigmoid_forward logaddexp logit logsumexp mse_loss nan_to_num nansum nll_loss_forward norm
    pixel_shuffle pixel_unshuffle rad2deg roll rot90 softshrink std_mean threshold
    upsample_bicubic2d upsample_bilinear2d upsample_linear1d upsample_trilinear3d
    upsample_nearest1d upsample_nearest2d upsample_nearest3d _upsample_nearest_exact1d
    _upsample_nearest_exact2d _upsample_nearest_exact3d _weight_norm_interface xlogy
    alias_copy expand_copy permute_copy t_copy transpose_copy unsqueeze_copy view_copy
"""


def decompositions() -> dict[Any, Any]:
    return dict(get_decompositions([getattr(torch.ops.aten, name) for name in _NAMES.split()]))


def export_decompositions() -> dict[Any, Any]:
    """Also the composite operators, such as `linear`, which only `torch.export` keeps whole."""
    composite = torch._C.DispatchKey.CompositeImplicitAutograd
    table = torch.export.default_decompositions().items()
    whole = {op: rule for op, rule in table if op.has_kernel_for_dispatch_key(composite)}
    return whole | decompositions()
