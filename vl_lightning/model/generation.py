"""Batched generation through stock `generate`, from vision features that are already there."""

import re
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from vl_lightning.data.frontend import Markers
from vl_lightning.families.backbone import Backbone
from vl_lightning.options import Generation
from vl_lightning.pack import Pack, Prompts


class Generated(NamedTuple):
    text: str
    truncated: bool
    """It reached `max_new_tokens` before its end."""


def generation_arguments(tokenizer: PreTrainedTokenizerBase, markers: Markers, options: Generation) -> dict[str, Any]:
    """Every setting is given, because the published generation configs sample and penalise by default."""
    samples, end_ids = options.temperature > 0, tokenizer.convert_tokens_to_ids(list(markers.ends))
    return {
        "max_new_tokens": options.max_new_tokens,
        "do_sample": samples,
        "temperature": options.temperature if samples else 1.0,
        "top_p": options.top_p if samples else 1.0,
        "top_k": options.top_k if samples else None,
        "repetition_penalty": options.repetition_penalty,
        "eos_token_id": end_ids,
        "pad_token_id": end_ids[-1],
        "use_cache": True,
    }


class Answerer:
    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, markers: Markers, options: Generation, synced: bool = False
    ) -> None:
        self.tokenizer, self.markers = tokenizer, markers
        self.arguments = generation_arguments(tokenizer, markers, options) | {"synced_gpus": synced}
        self.end_ids = tokenizer.convert_tokens_to_ids(list(markers.ends))

    def __call__(self, backbone: Backbone, pack: Pack, prompts: Prompts, features: Tensor | None) -> list[Generated]:
        # Padding with each row's own first token adds nothing for the repetition penalty to act on.
        first = prompts.input_ids.gather(1, prompts.attention_mask.argmax(dim=1, keepdim=True))
        input_ids = torch.where(prompts.attention_mask.bool(), prompts.input_ids, first)
        inputs = {"input_ids": input_ids, "attention_mask": prompts.attention_mask}
        if features is not None and prompts.media:
            sizes = [item.tokens for item in pack.media]
            pieces = features[:, : sum(sizes)].split(sizes, dim=1)
            media, own = [pack.media[place] for place in prompts.media], [pieces[place] for place in prompts.media]
            inputs |= backbone.generation_inputs(input_ids, media, own)
        output = backbone.model.generate(**inputs, **self.arguments)
        return [self._decoded(ids) for ids in output[: len(pack.rows), input_ids.shape[1] :].tolist()]

    def _decoded(self, ids: list[int]) -> Generated:
        """Box tokens and the user's own tokens are part of the answer."""
        end = next((place for place, token in enumerate(ids) if token in self.end_ids), len(ids))
        text = self.tokenizer.decode(ids[:end], clean_up_tokenization_spaces=False)
        text = re.sub(f"<{self.markers.structure}", "", text).removeprefix(self.markers.before_answer)
        return Generated(text, truncated=end == len(ids))
