"""Run by the Python that has vLLM: reads each recorded exchange with vLLM's own classes and preprocessing.

Takes a JSON file with a list of {model, loads, unloads, requests, replies, peft_config}, and a file to write.
"""

import asyncio
import json
import sys
from pathlib import Path
from types import SimpleNamespace

import torch
from vllm.config import LoRAConfig, ModelConfig, VllmConfig
from vllm.entrypoints.scale_out.token_in_token_out.protocol import GenerateRequest, GenerateTokensResponse
from vllm.entrypoints.scale_out.token_in_token_out.serving import ServingTokens
from vllm.entrypoints.serve.lora.protocol import LoadLoRAAdapterRequest, UnloadLoRAAdapterRequest
from vllm.lora.peft_helper import PEFTHelper
from vllm.renderers import renderer_from_config
from vllm.sampling_params import SamplingParams


def unknown_fields(request, kind):
    """vLLM passes over these without an error."""
    kind.model_validate(request)
    unknown = set(request) - set(kind.model_fields)
    return sorted(unknown | set(request.get("sampling_params", ())) - set(SamplingParams.__struct_fields__))


async def read(run):
    config = ModelConfig(run["model"], dtype="float32", max_model_len=2048, mm_processor_cache_gb=0)
    renderer = renderer_from_config(VllmConfig(model_config=config))
    route = SimpleNamespace(model_config=config, online_renderer=SimpleNamespace(renderer=renderer))
    PEFTHelper.from_dict(run["peft_config"]).validate_legal(LoRAConfig())
    kinds = {"requests": GenerateRequest, "loads": LoadLoRAAdapterRequest, "unloads": UnloadLoRAAdapterRequest}
    unknown = [name for key, kind in kinds.items() for request in run[key] for name in unknown_fields(request, kind)]
    prompts = []
    for given in run["requests"]:
        if not given.get("content_parts"):
            continue
        request = GenerateRequest.model_validate(given)
        request.sampling_params._validate_logit_bias(config)
        request.sampling_params._validate_stop_token_ids(config)
        made = await ServingTokens.build_engine_input(route, request)
        tensors = {}
        for item in (item for items in made["mm_kwargs"].values() for item in items):
            for name, value in item.get_data().items():
                tensors.setdefault(name, []).append(torch.as_tensor(value))
        prompts.append({"ids": list(made["prompt_token_ids"]), "tensors": tensors})
    replies = [GenerateTokensResponse.model_validate(reply).model_dump(mode="json") for reply in run["replies"]]
    return {"unknown": unknown, "prompts": prompts, "replies": replies}


if __name__ == "__main__":
    runs = json.loads(Path(sys.argv[1]).read_text())
    torch.save([asyncio.run(read(run)) for run in runs], sys.argv[2])
