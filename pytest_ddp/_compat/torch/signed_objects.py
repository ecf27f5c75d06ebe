"""Gathering pickles from other ranks, and loading none that a rank has not signed.

Gloo and NCCL authenticate nobody: a stranger who connects while a group is made can pass for a
rank. The ranks' store is private, so they agree on a key there.
"""

import hmac
import pickle
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from pytest_ddp._common.unpatched import os
from pytest_ddp._compat.torch import world

_SIGNATURE_SIZE = 32
#: Their members connect through no store.
_STORELESS_BACKENDS = ("mpi", "fake")
_keys: "weakref.WeakKeyDictionary[dist.ProcessGroup, bytes]" = weakref.WeakKeyDictionary()


def agree_on_key(store: dist.Store) -> bytes:
    """Return the random key that the first rank to call this has left in the store."""
    return store.compare_set("pytest-ddp signing key", "", os.urandom(32).hex())


def all_gather_object(obj: object, group: dist.ProcessGroup | None = None) -> list[Any]:
    """Return each member's `obj`, as torch's function of this name does."""
    __tracebackhide__ = True
    group = group or c10d._get_default_group()
    if group not in _keys:
        has_store = dist.get_backend(group) not in _STORELESS_BACKENDS
        _keys[group] = agree_on_key(world.store_of(group)) if has_store else b""
    device = c10d._get_object_coll_device(group)

    def all_gather(tensor: torch.Tensor) -> list[torch.Tensor]:
        __tracebackhide__ = True
        tensor = tensor.to(device)
        parts = [torch.empty_like(tensor) for _ in range(dist.get_world_size(group))]
        dist.all_gather(parts, tensor, group)
        return [part.cpu() for part in parts]

    # Gloo's threads cannot write to tensors that were made under inference mode.
    with torch.inference_mode(False):
        pickles = gather_signed(pickle.dumps(obj), _keys[group], all_gather)
    return list(map(pickle.loads, pickles))


def gather_signed(
    data: bytes, key: bytes, all_gather: Callable[[torch.Tensor], list[torch.Tensor]]
) -> list[memoryview]:
    """Return each member's `data`, or raise if any of it was not signed with `key`."""
    __tracebackhide__ = True
    signed = bytearray(hmac.digest(key, data, "sha256"))
    signed += data
    sizes = list(map(int, all_gather(torch.tensor([len(signed)], device="cpu"))))
    signed += bytes(max(sizes) - len(signed))
    parts = all_gather(torch.frombuffer(signed, dtype=torch.uint8))
    gathered = []
    for member, (part, size) in enumerate(zip(parts, sizes, strict=True)):
        received = part.numpy().data[:size]
        signature, body = received[:_SIGNATURE_SIZE], received[_SIGNATURE_SIZE:]
        if not hmac.compare_digest(signature, hmac.digest(key, body, "sha256")):
            raise RuntimeError(
                f"the object from the group's rank {member} has a wrong signature, and was not "
                "unpickled. Make the same calls in the same order on every rank; if they are, "
                "someone else has altered the ranks' traffic or posed as that rank"
            )
        gathered.append(body)
    return gathered
