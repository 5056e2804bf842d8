"""Samples from a vLLM server, which loads each step's adapter from the run's folder."""

import asyncio
import secrets
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from vl_lightning.data.frontend import Folded
from vl_lightning.data.sample import Sample
from vl_lightning.data.scanning import MODALITIES
from vl_lightning.errors import RowError, UserError, require
from vl_lightning.metrics.server import checked_address
from vl_lightning.options import Generation, require_positive
from vl_lightning.record import remove_folder
from vl_lightning.rollouts.engine import Drawn, Engine, EngineError, Setup, Weights
from vl_lightning.rollouts.vllm.adapters import adapts_vision, refused_parts
from vl_lightning.rollouts.vllm.client import GENERATE, HEALTH, LOAD, UNLOAD, Client, finished
from vl_lightning.rollouts.vllm.messages import MOST_BANNED, Messages, choices_in

_KEY = "model.objective.engine"
_REQUESTS_AT_ONCE = 128
_SECONDS_TO_UNLOAD = 10.0


@dataclass
class _Group:
    """The copies of one prompt. They go in one request, so that its pictures are sent once."""

    copies: list[int]
    answers: asyncio.Task[dict[int, Drawn]]


class VLLM(Engine):
    """Draws GRPO's samples from a vLLM server that serves the run's base model.

    Args:
        url: The server's address, such as http://127.0.0.1:8000. It must see the run's folder under the same path.
        api_key_env: The environment variable that holds the server's key.
        timeout: Seconds to wait for one reply, which brings all samples of a prompt.
        retries: Further attempts after a timeout, a lost connection or an error in the server.
    """

    takes_pictures = True

    def __init__(self, url: str, *, api_key_env: str | None = None, timeout: float = 400.0, retries: int = 3) -> None:
        address = checked_address(url, f"{_KEY}.url", "http://127.0.0.1:8000")
        require(not (address.query or address.fragment), f"{_KEY}.url may hold no ? or #. Give a key by api_key_env.")
        require_positive(_KEY, timeout=timeout)
        require(retries >= 0, f"{_KEY}.retries is {retries}; it must be 0 or more.")
        self._client = Client(address.geturl().rstrip("/").removesuffix("/v1"), api_key_env, timeout, retries)

    def start(self, setup: Setup) -> None:
        _require_loadable(setup)
        self._setup = setup
        self._messages = Messages(setup.encoder)
        require(
            len(self._messages.banned) <= MOST_BANNED,
            f"This model has {len(self._messages.banned):,} ids that must never be drawn, and vLLM bans at most "
            f"{MOST_BANNED:,}. Remove {_KEY}.",
        )
        urls = setup.from_every_rank(self._client.url)
        self._loads = urls.index(self._client.url) == setup.rank
        self._is_probed = setup.temperature == 1  # there raw and processed log-probabilities differ only by the bans
        self._together(lambda: self._try_prompts(len(urls)), UserError)
        self._together(lambda: finished(self._client.call(HEALTH)), UserError)

    def update(self, weights: Weights) -> None:
        self.release()  # what a killed run has left
        # vLLM reuses what it has cached under a path, also from an earlier start of this run.
        suffix = self._setup.from_every_rank(secrets.token_hex(4))[0]
        self._adapter = self._setup.folder.absolute() / f"step-{weights.step:06d}-{suffix}"
        self._groups: dict[tuple[int, int], _Group] = {}
        self._slots = asyncio.Semaphore(_REQUESTS_AT_ONCE)
        self._failure: EngineError | None = None
        weights.save(self._adapter)
        try:
            self._together(self._load, EngineError)
        except EngineError:
            self.release()
            raise

    def release(self) -> None:
        folder = self._setup.folder
        adapters = self._setup.from_every_rank(sorted(folder.glob("step-*")))[0]
        hasty = replace(self._client, timeout=min(self._client.timeout, _SECONDS_TO_UNLOAD), retries=0)
        for adapter in adapters:
            if self._loads:
                with suppress(EngineError):  # a server that is gone, or new, holds none
                    finished(hasty.call(UNLOAD, {"lora_name": adapter.name}))
            if self._setup.rank == 0:
                remove_folder(adapter)
        if self._setup.rank == 0:
            with suppress(OSError):
                folder.rmdir()

    async def generate(self, prompt: Sample, options: Generation, seed: int, copy: int) -> Drawn:
        key = (seed, id(prompt))
        if key not in self._groups:
            self._groups[key] = _Group([], asyncio.create_task(self._answers(prompt, options, seed)))
        group = self._groups[key]
        group.copies.append(copy)
        return (await group.answers)[copy]

    async def _answers(self, prompt: Sample, options: Generation, seed: int) -> dict[int, Drawn]:
        """vLLM gives a request's answer i the seed + i, so it does not matter which copies have asked by now."""
        asked = self._groups.pop((seed, id(prompt))).copies
        copies = range(min(asked), max(asked) + 1)
        seeds = range(seed + copies.start, seed + copies.stop)
        async with self._slots:
            if self._failure:  # those that wait for a slot need not each find out that the server is dead
                raise self._failure
            try:
                folded = self._folded(prompt)
                request = await asyncio.to_thread(self._messages.request, folded, prompt.media, options, seeds)
                response = await self._client.call(GENERATE, request | {"model": self._adapter.name})
                choices = choices_in(response, folded.expanded, len(copies))
                drawn = [self._messages.drawn(choice, options) for choice in choices]
            except EngineError as error:
                self._failure = EngineError(f"Sampling for {self._setup.prompts.where(prompt.number)}: {error}")
                raise self._failure from None
        return dict(zip(copies, drawn, strict=True))

    def _folded(self, prompt: Sample) -> Folded:
        try:
            return self._messages.folded(prompt)
        except RowError as error:
            raise EngineError(str(error)) from None

    def _try_prompts(self, ranks: int) -> None:
        """The first row with an image, and this rank's share of those with a video."""
        prompts = self._setup.prompts
        kinds = prompts.columns["modality"]
        images = np.flatnonzero(kinds == MODALITIES.index("image"))[:1]
        videos = np.flatnonzero(kinds == MODALITIES.index("video"))[self._setup.rank :: ranks]
        for number in np.append(images, videos).tolist():
            try:
                prompt = prompts.sample(number)
            except RowError:  # the step that meets it will say so
                continue
            try:
                self._messages.folded(prompt)
            except RowError as error:
                raise UserError(f"{prompts.where(number)}: {error}") from None

    def _load(self) -> None:
        if not self._loads:
            return
        request = {
            "lora_name": self._adapter.name,
            "lora_path": str(self._adapter),
            "load_inplace": True,  # an attempt whose reply was lost may have loaded it
            "is_3d_lora_weight": bool((self._setup.peft_config or {}).get("target_parameters")),
        }
        finished(self._client.call(LOAD, request))
        if not self._is_probed:
            self._require_processed_log_probs()
            self._is_probed = True

    def _require_processed_log_probs(self) -> None:
        """Near a temperature of 1 the gap would not show raw ones. A forced token's is 0 only if it is processed."""
        token = self._messages.ends[0]
        options = Generation(1, 1.0)
        request = self._messages.request(Folded([token]), [], options, range(1))
        request["sampling_params"]["logit_bias"] = {str(token): 100.0}
        response = finished(self._client.call(GENERATE, request | {"model": self._adapter.name}))
        [choice] = choices_in(response, [token], 1)
        if self._messages.drawn(choice, options).log_probs[0] < -1e-4:
            raise EngineError(
                f"vLLM's log-probabilities leave out the temperature, which is {self._setup.temperature:g}. "
                "Start it with --logprobs-mode processed_logprobs."
            )

    def _together(self, work: Callable[[], object], kind: type[UserError]) -> None:
        """A failure on any rank is raised on all."""
        failure = None
        try:
            work()
        except UserError as error:
            failure = str(error)
        if failure := next(filter(None, self._setup.from_every_rank(failure)), None):
            raise kind(failure)


def _require_loadable(setup: Setup) -> None:
    config = setup.peft_config
    if config is None:
        raise UserError(f"vLLM takes a run's weights as a LoRA adapter. Set model.lora, or remove {_KEY}.")
    refused = refused_parts(config)
    require(
        not refused,
        f"vLLM refuses adapters with {', '.join(refused)}. Train plain LoRA alone (see model.lora, model.train, "
        f"model.new_tokens and the tokens of model.heads), or remove {_KEY}.",
    )
    require(
        not adapts_vision(config["target_modules"] or [], setup.vision_modules),
        "vLLM ignores LoRA on the vision tower and mergers, so it would sample from other weights than those that "
        f"train. Set model.lora.parts to [language], or remove {_KEY}.",
    )
