"""bitsandbytes' kernels on the device at hand, against plain arithmetic."""

import torch
from peft.utils.integrations import dequantize_module_weight
from torch import Tensor

from vl_lightning.selftest.bench import Bench, relative_error
from vl_lightning.tuning.loading import import_bitsandbytes_offline

_WEIGHT_ROUNDING = {"nf4": 0.15, "int8": 0.02}


def gradient(bench: Bench, family: str, precision: str, kind: str) -> tuple[float, float]:
    """One SGD step, against stock in fp32 on the values that the quantized weights stand for."""
    module = bench.module(family, quantization=kind)
    trainer = bench.trainer(precision)
    trainer.fit(module, bench.data(family))
    module.to(bench.device)
    stock = bench.stock(family, "32-true")
    quantized = [item for item in module.model.named_modules() if type(item[1]).__module__.startswith("bitsandbytes")]
    if not quantized:
        raise RuntimeError("no layer was quantized")
    for name, layer in quantized:
        weight = stock.get_base_model().get_submodule(name).weight.detach()
        values = dequantize_module_weight(layer)
        if not relative_error(values, weight) <= _WEIGHT_ROUNDING[kind]:
            raise RuntimeError(f"{name} is far from its unquantized weights")
        weight.copy_(values)
    expected = bench.gradient_of(stock, family, "32-true")
    allowed = bench.allowed_error(family, precision)
    if kind == "int8" and bench.device.type == "cuda":  # there the layers round their inputs to int8 too
        allowed += 0.1
    return relative_error(bench.update(family, trainer), expected), allowed


def optimizer(device: torch.device) -> tuple[float, float]:
    """Ten steps of the 8-bit AdamW, against torch's."""
    import_bitsandbytes_offline()
    from bitsandbytes.optim import AdamW8bit

    gradients = torch.randn(10, 128, 128, generator=torch.Generator().manual_seed(0)).to(device)
    ends: list[Tensor] = []
    for kind in (AdamW8bit, torch.optim.AdamW):
        parameter = torch.nn.Parameter(torch.zeros_like(gradients[0]))
        stepper = kind([parameter], lr=0.01)
        for step_gradient in gradients:
            parameter.grad = step_gradient.clone()
            stepper.step()
        ends.append(parameter.detach())
    return relative_error(*ends), 0.1
