"""One rank of many, with tensors that have a size and no memory. So a large model takes a step in any process."""

import weakref
from contextlib import contextmanager
from unittest import mock

import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, unset_fake_temporarily
from torch.distributed.tensor import DTensor
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Memory(TorchDispatchMode):
    """Counts the bytes of all storages that are alive. What is worked out from real indices alone stays real."""

    def __init__(self):
        super().__init__()
        self.now = 0
        self.peak = 0
        self._sizes = {}

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented  # it comes back with its shards
        kwargs = kwargs or {}
        inputs = [item for item in tree_leaves((args, kwargs)) if isinstance(item, torch.Tensor)]
        makes_indices = function.overloadpacket is torch.ops.aten.arange or kwargs.get("dtype") in _INDICES
        if (inputs or makes_indices) and not any(isinstance(item, FakeTensor) for item in inputs):
            with unset_fake_temporarily():
                result = function(*args, **kwargs)
        else:
            result = function(*args, **kwargs)
        for item in tree_leaves(result):
            if isinstance(item, torch.Tensor):
                self.note(item.untyped_storage())
        return result

    def note(self, storage):
        key = id(storage)
        if key not in self._sizes:
            weakref.finalize(storage, self._forget, key)
        self.now += storage.nbytes() - self._sizes.get(key, 0)
        self._sizes[key] = storage.nbytes()
        self.peak = max(self.peak, self.now)

    def _forget(self, key):
        self.now -= self._sizes.pop(key)


_INDICES = (torch.int64, torch.int32, torch.bool)


@contextmanager
def fake_rank(ranks):
    memory = Memory()
    stock_resize = torch.UntypedStorage.resize_

    def resize(storage, size):
        """How FSDP frees and refills a gathered weight."""
        stock_resize(storage, size)
        memory.note(storage)
        return storage

    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
    try:
        with (
            mock.patch.object(torch.UntypedStorage, "resize_", resize),
            FakeTensorMode(allow_non_fake_inputs=True),
            memory,
        ):
            yield memory
    finally:
        torch.distributed.destroy_process_group()


def give_fake_parameters(network):
    """In place of those on the meta device. Tied ones stay tied."""
    fakes = {}
    for module in network.modules():
        for name, item in list(module.named_parameters(recurse=False)):
            if item not in fakes:
                fakes[item] = nn.Parameter(torch.empty(item.shape, dtype=item.dtype), item.requires_grad)
            setattr(module, name, fakes[item])
