"""Comparing the PyTorch back end with eager mode."""

import torch
from torch.utils import _pytree as pytree


def compile_whole(function, **settings):
    return torch.compile(function, backend="loopwright", fullgraph=True, **settings)


def assert_same(got, wanted):
    """Equal dtypes, shapes and NaNs, and values that differ only by rounding."""
    leaves = pytree.tree_leaves_with_path(wanted)
    for ours, (path, theirs) in zip(pytree.tree_leaves(got), leaves, strict=True):
        loose = getattr(theirs, "dtype", None) == torch.float16
        torch.testing.assert_close(
            ours,
            theirs,
            rtol=2e-3 if loose else 1e-4,
            atol=1e-3 if loose else 1e-5,
            equal_nan=True,
            msg=lambda text, path=path: f"result{pytree.keystr(path)}: {text}",
        )
