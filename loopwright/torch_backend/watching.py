"""Noticing every write to a weight, without reading the weights on each call.

A tensor's version counter misses too much: writes through `.data` and NumPy, fused optimisers, and
everything under inference mode. So a watched storage is made copy-on-write, with no second owner.
PyTorch ends that state, at no cost, whenever anything asks for a writable pointer. Not every such
request is followed by a write, so a digest then tells whether the weight has changed.
"""

from __future__ import annotations

import contextlib
import gc
import hashlib
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import psutil
import torch
from torch import Tensor

from loopwright.frontend.torch.tensors import borrow_array

_is_untouched = torch._C._is_cow_tensor


class Watch:
    """Tells whether weights may have been written or replaced since it was made.

    Weights in memory that others can write behind PyTorch's back cannot be watched. `places` are
    the positions of the rest.
    """

    #: Counts the times that any storage was made copy-on-write. Graphs share weights, so a storage
    #: in that state may have been written, and then protected again by another watch.
    _epoch = 0

    def __init__(self, weights: Sequence[Tensor]) -> None:
        self.places = _protect(weights)
        watched = [weights[place] for place in self.places]
        self._addresses = list(map(Tensor.const_data_ptr, watched))
        self._marks = list(map(_mark_of, watched))
        self._seen = Watch._epoch

    def is_quiet(self, weights: Sequence[Tensor]) -> bool:
        watched = [weights[place] for place in self.places]
        if not all(map(_is_untouched, watched)):
            return False
        if list(map(Tensor.const_data_ptr, watched)) != self._addresses:
            return False
        if self._seen != (epoch := Watch._epoch):
            if list(map(_mark_of, watched)) != self._marks:
                return False
            self._seen = epoch
        return True


def digests(weights: Sequence[Tensor], places: Sequence[int]) -> dict[int, bytes]:
    return {place: hashlib.sha256(borrow_array(weights[place]).data).digest() for place in places}


def _mark_of(weight: Tensor) -> int | None:
    """The epoch in which we protected the storage. Its Python object lives as long as it does."""
    return getattr(weight.untyped_storage(), "_loopwright_epoch", None)


def _protect(weights: Sequence[Tensor]) -> list[int]:
    """Makes storages copy-on-write, and returns the places of the weights that now are."""
    touched = [w for w in weights if not _is_untouched(w) or _mark_of(w) is None]
    # PyTorch fixes the size of a storage that it lends to NumPy, or whose memory it does not own.
    fixed = [weight for weight in touched if not weight.untyped_storage().resizable()]
    lent = _lent_to_numpy(fixed)
    checkpoints = _mapped_checkpoints() if fixed else []
    for weight in touched:
        storage = weight.untyped_storage()
        if storage._cdata in lent or storage.is_shared():
            continue
        if not storage.resizable() and any(weight.const_data_ptr() in c for c in checkpoints):
            storage._swap_data_ptr_(storage.clone())
        try:
            torch._lazy_clone(weight.detach())
        except RuntimeError:  # the memory is someone else's, as after `torch.from_numpy`
            continue
        Watch._epoch += 1
        storage._loopwright_epoch = Watch._epoch
    return [i for i, w in enumerate(weights) if _is_untouched(w) and _mark_of(w) is not None]


def _lent_to_numpy(weights: Sequence[Tensor]) -> set[int]:
    """The addresses of the storages that a NumPy array may still point into.

    Such an array owns a tensor of its own, which the garbage collector cannot reach. Any tensor
    that it can reach, in a `state_dict` for instance, writes through PyTorch.
    """
    storages = [weight.untyped_storage() for weight in weights]
    # One use is the storage's Python object.
    uses = {each._cdata: torch._C._storage_Use_Count(each._cdata) - 1 for each in storages}
    known = list(weights)
    if sum(uses.values()) > len(known):
        plain = (Tensor, torch.nn.Parameter)
        known += [item for item in gc.get_referents(*gc.get_objects()) if type(item) in plain]
    known += [tensor._base for tensor in known if tensor._base is not None]
    distinct = {tensor._cdata: tensor for tensor in known if torch._C._has_storage(tensor)}
    seen = Counter(map(torch._C._storage_address, distinct.values()))
    return {address for address, count in uses.items() if count > seen[address]}


def _mapped_checkpoints() -> list[range]:
    """Where safetensors files and PyTorch's own are mapped privately, as their loaders leave them.

    Such a weight behaves like any other, but can be copy-on-write only in PyTorch's own memory.
    """
    found = []
    for mapping in psutil.Process().memory_maps(grouped=False) if psutil.LINUX else ():
        if mapping.perms == "rw-p" and (path := Path(mapping.path)).is_file():
            with contextlib.suppress(OSError), path.open("rb") as file:
                if (start := file.read(9)).startswith(b"PK") or start.endswith(b"{"):
                    found.append(range(*(int(end, 16) for end in mapping.addr.split("-"))))
    return found
