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
from loopwright.system.forking import Lock

_is_untouched = torch._C._is_cow_tensor
_protecting = Lock()


class Watch:
    """Tells whether weights may have been written or replaced since it was made.

    Weights in memory that others can write behind PyTorch's back cannot be watched. `places` are
    the positions of the rest.
    """

    #: Counts the times that any storage was made copy-on-write. Graphs share weights, so a storage
    #: in that state may have been written, and then protected again by another watch.
    _epoch = 0

    def __init__(self, weights: Sequence[Tensor]) -> None:
        with _protecting:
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
    lent = _lent_storages(touched)
    # PyTorch fixes the size of a storage that it lends to NumPy, or whose memory it does not own.
    any_fixed = not all(weight.untyped_storage().resizable() for weight in touched)
    checkpoints = _mapped_checkpoints() if any_fixed else []
    for weight in touched:
        storage = weight.untyped_storage()
        if storage._cdata in lent or storage.is_shared():
            continue
        if not storage.resizable() and any(weight.const_data_ptr() in c for c in checkpoints):
            storage._swap_data_ptr_(storage.clone())
        # The mark comes first, so that another thread never sees a new state with the old mark.
        storage._loopwright_epoch = Watch._epoch + 1
        storage._loopwright_uses = _uses_of(storage)
        Watch._epoch += 1
        with contextlib.suppress(RuntimeError):  # not PyTorch's memory, as after `from_numpy`
            torch._lazy_clone(weight.detach())
    return [i for i, w in enumerate(weights) if _is_untouched(w) and _mark_of(w) is not None]


def _uses_of(storage: torch.UntypedStorage) -> int:
    """How many tensors share a storage. Its own Python object counts as a use too."""
    return int(torch._C._storage_Use_Count(storage._cdata)) - 1


def _lent_storages(weights: Sequence[Tensor]) -> set[int]:
    """The addresses of the storages that a NumPy array or a DLPack capsule may point into.

    Either owns a tensor of its own, which no Python container holds. Other tensors that share the
    storage, those of a `state_dict` for instance, write through PyTorch.
    """
    suspects = set()
    for storage in (weight.untyped_storage() for weight in weights):
        # A search of the heap is slow, so it is not repeated for tensors that it has cleared.
        cleared = getattr(storage, "_loopwright_uses", 1) if storage.resizable() else 1
        if _uses_of(storage) > cleared:
            suspects.add(storage._cdata)
    if not suspects:
        return suspects
    objects = gc.get_objects()
    sharing = [
        item
        for item in objects
        if type(item) is Tensor
        and torch._C._has_storage(item)
        and torch._C._storage_address(item) in suspects
    ]
    held = {id(t._base) for t in (*sharing, *weights)} | set(map(id, weights))
    loose = {id(t): t for t in sharing if not t.requires_grad and id(t) not in held}
    unheld = loose.keys() - map(id, gc.get_referents(*objects)) if loose else ()
    lent = {torch._C._storage_address(loose[key]) for key in unheld}
    if gc.get_freeze_count():  # the search misses frozen objects, so every use needs explaining
        found = {t._cdata: t for t in (*sharing, *weights)}
        found |= {t._base._cdata: t for t in list(found.values()) if t._base is not None}
        seen = Counter(map(torch._C._storage_address, found.values()))
        storages = (weight.untyped_storage() for weight in weights)
        lent |= {s._cdata for s in storages if not s.resizable() and _uses_of(s) > seen[s._cdata]}
    return lent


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
