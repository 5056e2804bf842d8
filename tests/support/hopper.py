"""Builds Inductor's Triton kernels for an H100, on a machine with no GPU."""

import copy
from contextlib import ExitStack, contextmanager
from functools import partial
from types import SimpleNamespace
from unittest import mock

import torch
from functorch.compile import make_boxed_func
from torch._dynamo.device_interface import CudaInterface
from torch._guards import detect_fake_mode
from torch._inductor import async_compile, codecache, config
from torch._inductor.compile_fx import compile_fx, compile_fx_inner
from torch._inductor.runtime.hints import DeviceProperties
from torch.utils._pytree import tree_map_only

CUDA = torch.device("cuda", 0)
H100 = SimpleNamespace(
    name="H100",
    gcnArchName="H100",
    major=9,
    minor=0,
    multi_processor_count=132,
    regs_per_multiprocessor=65536,
    max_threads_per_multi_processor=2048,
    warp_size=32,
    total_memory=80 << 30,
)


@contextmanager
def building_for_hopper():
    """Each graph of `torch.compile` is built for sm_90, and then run eagerly on the CPU. Gives the compiled kernels."""
    kernels = []
    backend = partial(compile_fx, inner_compile=partial(_build_and_run_eagerly, kernels))
    settings = {"force_disable_caches": True, "compile_threads": 1, "use_static_cuda_launcher": False}
    with mock.patch.object(torch, "compile", partial(torch.compile, backend=backend)), config.patch(settings):
        yield kernels


def _build_and_run_eagerly(kernels, graph, inputs, **options):
    fake_mode = detect_fake_mode(inputs)
    with _as_if_on_an_h100(kernels):
        twin = torch.fx.GraphModule(graph, copy.deepcopy(graph.graph))
        move = partial(_on_cuda, fake_mode)
        for node in twin.graph.nodes:
            node.args, node.kwargs = tree_map_only(torch.device, lambda _: CUDA, (node.args, dict(node.kwargs)))
            node.meta["val"] = tree_map_only(torch.Tensor, move, node.meta.get("val"))
        twin.recompile()
        compile_fx_inner(twin, tree_map_only(torch.Tensor, move, list(inputs)), **options)
    return make_boxed_func(graph.forward)


def _on_cuda(fake_mode, tensor):
    with fake_mode:
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=CUDA)


@contextmanager
def _as_if_on_an_h100(kernels):
    from triton.backends.compiler import GPUTarget
    from triton.runtime import driver

    def build(_, name, source, **__):
        kernel = getattr(codecache.PyCodeCache.load(source), name)
        kernel.precompile(warm_cache_only=True)
        kernels.extend(result.kernel for result in kernel.compile_results)
        return kernel

    answers = {"get_device_properties": H100, "get_device_capability": (9, 0), "current_device": 0}
    answers |= {"is_bf16_supported": True, "_lazy_init": None, "get_device_name": H100.name}
    of_cuda = {name: lambda *_, answer=answer, **__: answer for name, answer in answers.items()}
    of_triton = SimpleNamespace(get_current_target=lambda: GPUTarget("cuda", 90, 32), get_current_device=lambda: 0)
    properties = DeviceProperties("cuda", 0, 132, 90, 9, 65536, 2048, warp_size=32)
    with ExitStack() as stack:
        for patch in (
            mock.patch.multiple(torch.cuda, **of_cuda),
            mock.patch.object(CudaInterface, "get_device_properties", lambda *_: H100),
            mock.patch.object(CudaInterface, "is_bf16_supported", lambda **_: True),
            mock.patch.object(DeviceProperties, "create", lambda device: properties),
            mock.patch.object(driver, "_active", of_triton),
            mock.patch("torch._inductor.scheduler.has_triton", lambda: True),
            mock.patch("torch._inductor.runtime.triton_helpers.set_driver_to_gpu", lambda: None),
            mock.patch.object(async_compile.AsyncCompile, "triton", build),
        ):
            stack.enter_context(patch)
        yield
