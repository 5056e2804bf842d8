"""A pretend cuda:0, for machines with none. Import it before torch, which must be a CUDA build; it also needs `cc`.

Its tensors say cuda:0 and hold their values on the CPU. So branches for CUDA, CUDA's autocast and backward all run,
with real numbers. It refuses mixed devices, holds FlashAttention to its rules, and notes each wait for the device.
"""

import contextlib
import ctypes
import os
import subprocess
import sys
import tempfile
import traceback
from collections import Counter
from unittest import mock

assert "torch" not in sys.modules, "torch would already have bound the real driver's symbols"

# Before backward, autograd asks the driver how many devices there are, and whether they have a context.
_DRIVER = b"""
int devices;
signed char _ZN3c104cuda12device_countEv(void) { return devices; }
int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) { *active = 0; return 0; }
"""
with tempfile.TemporaryDirectory() as _folder:
    _command = ["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-xc", "-", "-o", f"{_folder}/driver.so"]
    subprocess.run(_command, input=_DRIVER, check=True)
    _driver_devices = ctypes.c_int.in_dll(ctypes.CDLL(f"{_folder}/driver.so", ctypes.RTLD_GLOBAL), "devices")

import torch  # noqa: E402
from pretend_kernels import KERNELS, scaled_dot_product_attention  # noqa: E402
from torch.utils._device import _device_constructors  # noqa: E402
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing  # noqa: E402
from torch.utils._pytree import tree_leaves, tree_map  # noqa: E402

waits = Counter()
"""By cause and line of code."""
kernels = Counter()
"""Calls, by the operator's name."""

_READS_ON_THE_HOST = {"_local_scalar_dense", "nonzero", "masked_select", "_unique2", "unique_consecutive", "equal"}
_READS_ON_THE_HOST |= {"is_nonzero", "bincount", "masked_scatter_backward"}
_generator = torch.Generator()


class OnGpu(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, host):
        layout = {"strides": host.stride(), "storage_offset": host.storage_offset(), "dtype": host.dtype}
        self = torch.Tensor._make_wrapper_subclass(cls, host.shape, device=torch.device("cuda", 0), **layout)
        self.host = host
        return self

    @property
    def data(self):
        return self.detach()

    @data.setter
    def data(self, value):
        torch._C.TensorBase.data.__set__(self, value)
        self.host = value.host

    def __repr__(self):
        return f"OnGpu({self.host})"

    def __format__(self, spec):
        return format(self.host, spec)

    def tolist(self):
        _note_wait("tolist")
        return self.host.tolist()

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        return _run(function, args, kwargs or {})


class _Factories(TorchDispatchMode):
    """Catches the calls that make a tensor on the device from none."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        return _run(function, args, kwargs or {})


def _note_wait(cause):
    frames = [frame for frame in traceback.extract_stack() if "/torch/" not in frame.filename]
    frame = [frame for frame in frames if frame.filename != __file__][-1]
    waits[f"{cause} {frame.filename.rpartition('site-packages/')[2]}:{frame.lineno}"] += 1


def _run(function, args, kwargs):
    name, target = function.overloadpacket.__name__, kwargs.get("device")
    tensors = [item for item in tree_leaves((args, kwargs)) if isinstance(item, torch.Tensor)]
    reads_device = any(isinstance(item, OnGpu) for item in tensors)
    writes_device = reads_device if target is None else torch.device(target).type == "cuda"
    if not reads_device and not writes_device:
        return function(*args, **kwargs)
    if name == "copy_":
        writes_device, reads_device = (isinstance(item, OnGpu) for item in args[:2])
    _check_devices(name, args, kwargs, tensors, reads_device, writes_device)
    kernels[name] += 1

    host_args, host_kwargs = tree_map(lambda item: item.host if isinstance(item, OnGpu) else item, (args, kwargs))
    if target is not None:
        host_kwargs["device"] = torch.device("cpu")
    draws = _device_generator() if torch.Tag.nondeterministic_seeded in function.tags else contextlib.nullcontext()
    with torch.autocast("cpu", enabled=False), draws:
        result = KERNELS.get(name, function)(*host_args, **host_kwargs)
    return _on_device(function, args, kwargs, result) if writes_device else result


def _check_devices(name, args, kwargs, tensors, reads_device, writes_device):
    on_host = [item for item in tensors if not isinstance(item, OnGpu) and item.dim()]
    if name in ("_to_copy", "copy_"):
        is_async = kwargs.get("non_blocking") or name == "copy_" and args[2:3] == (True,)
        if reads_device != writes_device and not is_async and (tensors[-1].dim() or name == "_to_copy"):
            _note_wait("download" if reads_device else "blocking upload")
    elif name.startswith(("index", "_index_put")) and isinstance(args[1], list | tuple):
        if not isinstance(args[0], OnGpu):
            raise RuntimeError(f"{name}: a tensor on the host is indexed by one on cuda:0")
        if on_host or any(index is not None and index.dtype == torch.bool for index in args[1]):
            _note_wait("index")
    elif reads_device and on_host and kwargs.get("device") is None:
        raise RuntimeError(f"{name}: expected all tensors on one device, and found cuda:0 and cpu")
    if name in _READS_ON_THE_HOST or name == "repeat_interleave" and kwargs.get("output_size") is None:
        _note_wait(name)


def _on_device(function, args, kwargs, result):
    schema = function._schema
    if not (schema.is_mutable and any(returned.alias_info for returned in schema.returns)):
        return tree_map(lambda item: OnGpu(item) if isinstance(item, torch.Tensor) else item, result)
    given = dict(zip((argument.name for argument in schema.arguments), args, strict=False)) | kwargs
    written = [given[item.name] for item in schema.arguments if item.alias_info and item.alias_info.is_write]
    if torch.Tag.inplace_view in function.tags:
        return return_and_correct_aliasing(function, args, kwargs, written[0])
    return written[0] if len(schema.returns) == 1 else tuple(written)


@contextlib.contextmanager
def _device_generator():
    """As on a real device, draws do not come from the CPU's generator."""
    of_the_host = torch.get_rng_state()
    torch.set_rng_state(_generator.get_state())
    try:
        yield
    finally:
        _generator.set_state(torch.get_rng_state())
        torch.set_rng_state(of_the_host)


def _tensor(data, *args, _stock=torch.tensor, **kwargs):
    """The constructor would read CUDA scalars in a list without dispatching."""
    if isinstance(data, list | tuple):
        data = tree_map(lambda item: item.tolist() if isinstance(item, OnGpu) else item, data)
    return _stock(data, *args, **kwargs)


def _cuda_module(capability, memory):
    properties = mock.Mock(major=capability[0], minor=capability[1], total_memory=memory)
    properties.configure_mock(memory_clock_rate=1_215_000, memory_bus_width=5120)  # these choose the experts' kernel
    constants = dict.fromkeys(["_lazy_init", "set_device", "empty_cache", "synchronize", "set_rng_state_all"])
    constants |= dict.fromkeys(["memory_reserved", "memory_allocated", "max_memory_allocated", "current_device"], 0)
    constants |= {"is_available": True, "device_count": 1, "is_current_stream_capturing": False}
    constants |= {"is_bf16_supported": capability[0] >= 8, "get_device_capability": capability}
    constants |= {"get_device_name": "pretend", "get_device_properties": properties, "get_rng_state_all": []}
    constants |= {"mem_get_info": (memory, memory), "reset_peak_memory_stats": None}
    return {name: lambda *_, value=value, **__: value for name, value in constants.items()} | {
        "manual_seed": _generator.manual_seed,
        "manual_seed_all": _generator.manual_seed,
        "get_rng_state": lambda *_: _generator.get_state(),
        "set_rng_state": lambda state, *_: _generator.set_state(state),
    }


@contextlib.contextmanager
def pretend_gpu(capability=(8, 0), memory=1 << 34):
    torch._C._ensureCUDADeviceGuardSet()
    _device_constructors()  # it remembers torch.tensor for good, and must not get the stand-in
    with contextlib.ExitStack() as stack:
        stack.callback(torch._C._set_only_lift_cpu_tensors, torch._C._only_lift_cpu_tensors())
        stack.callback(torch.__future__.set_swap_module_params_on_conversion, False)
        stack.callback(setattr, _driver_devices, "value", 0)
        torch._C._set_only_lift_cpu_tensors(True)
        torch.__future__.set_swap_module_params_on_conversion(True)
        _driver_devices.value = 127
        for context in (
            mock.patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1"),  # a dispatch mode holds for one thread
            mock.patch.multiple(torch.cuda, **_cuda_module(capability, memory)),
            mock.patch.object(torch.nn.functional, "scaled_dot_product_attention", scaled_dot_product_attention),
            mock.patch.object(torch.Tensor, "pin_memory", lambda tensor, *_: tensor),
            mock.patch.object(torch._C, "_cuda_clearCublasWorkspaces", lambda: None),
            mock.patch.object(torch, "tensor", _tensor),
            mock.patch.object(torch.accelerator, "is_available", lambda: False),
            torch.autograd.set_multithreading_enabled(False),
            _Factories(),
        ):
            stack.enter_context(context)
        yield
