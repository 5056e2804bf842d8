"""What is sent to vLLM's route for tokens, and what may come back."""

import base64
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import httpx

from vl_lightning.data.encoding import Encoder
from vl_lightning.data.frontend import Folded
from vl_lightning.data.sample import Media, Sample
from vl_lightning.options import Generation
from vl_lightning.rollouts.engine import Drawn, EngineError
from vl_lightning.rollouts.vllm.client import GO_ON

MOST_BANNED = 1024
_BAN = -100.0


@dataclass(frozen=True)
class Choice:
    ids: list[int]
    log_probs: list[float]
    reason: str


class Messages:
    def __init__(self, encoder: Encoder) -> None:
        self._encoder = encoder
        self.ends = encoder.vocabulary.ends
        self.banned: set[int] = set(encoder.vocabulary.banned(encoder.frontend.vocab_size).nonzero()[0].tolist())

    def folded(self, prompt: Sample) -> Folded:
        return self._encoder.frontend.folded(prompt, self._encoder.processor)

    def request(self, folded: Folded, media: Sequence[Media], options: Generation, seeds: range) -> dict[str, Any]:
        """For one answer from each of these seeds. The caller adds the adapter's name."""
        bias = _BAN * max(options.temperature, 1)  # the temperature divides it
        sampling = {
            "n": len(seeds),
            "seed": seeds.start,
            "max_tokens": options.longest,
            "temperature": options.temperature,
            "top_p": options.top_p,
            "top_k": options.top_k,
            "repetition_penalty": options.repetition_penalty,
            "logprobs": 0,
            "logit_bias": {str(token): bias for token in sorted(self.banned)},
            "stop_token_ids": self.ends,
            "ignore_eos": True,  # the server's folder may name other end tokens
        }
        if options.stop:
            sampling |= {"stop": options.stop, "skip_special_tokens": False}
        request = {"token_ids": folded.ids, "sampling_params": sampling, "return_token_ids": True}
        if media:
            request |= {"content_parts": list(map(self._part, media)), "mm_processor_kwargs": folded.processor}
        if any(item.is_video for item in media):
            request["media_io_kwargs"] = {"video": folded.video | {"num_frames": -1}}
        return request

    def _part(self, item: Media) -> dict[str, str]:
        pngs = item.pngs or self._encoder.frontend.pngs(item.load(), item)  # an episode was shown it
        data = ",".join(base64.b64encode(png).decode() for png in pngs)
        if item.is_video:  # vLLM knows a list of frames by this type, whatever their format
            return {"type": "video_url", "url": f"data:video/jpeg;base64,{data}"}
        return {"type": "image_url", "url": f"data:image/png;base64,{data}"}

    def drawn(self, choice: Choice, options: Generation) -> Drawn:
        ids = choice.ids
        longest = options.longest
        is_whole = ids and (len(ids) == longest or self._encoder.vocabulary.has_ended(ids, options.stop))
        if not is_whole or len(ids) > longest:
            remedy = "Raise its --max-model-len." if choice.reason == "length" else GO_ON
            raise EngineError(
                f"vLLM ended an answer after {len(ids)} of {longest} tokens, for the reason {choice.reason!r}. {remedy}"
            )
        if unwanted := self.banned.intersection(ids):
            raise EngineError(f"vLLM drew the token {min(unwanted)}, which logit_bias bans. Use vLLM 0.36 or later.")
        if len(choice.log_probs) != len(ids) or not all(map(math.isfinite, choice.log_probs)):
            raise EngineError(f"vLLM gave no finite log-probability for some tokens of an answer. {GO_ON}")
        return Drawn(ids, choice.log_probs)


def choices_in(response: httpx.Response, expanded: list[int], count: int) -> list[Choice]:
    """In the order of their seeds, if the server has answered the prompt that we will train on."""
    try:
        reply = response.json()
        seen = list(reply["prompt_token_ids"])
        by_index = {choice["index"]: _choice(choice) for choice in reply["choices"]}
        choices = [by_index[index] for index in range(count)]
    except (ValueError, LookupError, TypeError) as error:
        raise EngineError(
            f"{response.url} gave no reply of vLLM's form ({type(error).__name__}: {error}). Use vLLM 0.36 or later."
        ) from None
    if seen != expanded:
        pairs = enumerate(zip(seen, expanded, strict=False))
        first = next((place for place, (theirs, ours) in pairs if theirs != ours), min(len(seen), len(expanded)))
        raise EngineError(
            f"vLLM's prompt differs from ours, from token {first} on: it has {len(seen)} tokens, and ours "
            f"{len(expanded)}. Serve the run's own base model, with --trust-request-mm-kwargs and no video pruning."
        )
    return choices


def _choice(choice: dict[str, Any]) -> Choice:
    entries = (choice["logprobs"] or {}).get("content") or []
    log_probs = [float(entry["logprob"]) for entry in entries]
    return Choice([int(token) for token in choice["token_ids"] or []], log_probs, str(choice["finish_reason"]))
