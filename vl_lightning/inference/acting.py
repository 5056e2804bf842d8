"""Rows -> lines of predictions, by the loop that trains an agent."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from vl_lightning.batching.packing import Packer
from vl_lightning.batching.repacking import Repacker
from vl_lightning.data.sample import Sample
from vl_lightning.errors import UserError
from vl_lightning.files import seed_of
from vl_lightning.inference.voice import Voice
from vl_lightning.model.network import Network
from vl_lightning.model.sampling import Request
from vl_lightning.model.turns import TurnSampler
from vl_lightning.options import Generation
from vl_lightning.pack import Generated
from vl_lightning.rewards.finding import Named
from vl_lightning.rewards.weighted import Rewards
from vl_lightning.rollouts import Rollouts
from vl_lightning.rollouts.agent import USUAL_TIMEOUT, USUAL_TURNS, Agent
from vl_lightning.rollouts.environment import Environments, GivenEnvironment
from vl_lightning.rollouts.playing import Venue
from vl_lightning.rollouts.tools import BUILT_IN

_PACK_TOKENS = 8192


@dataclass(frozen=True)
class Acting:
    """What `ask` and `predict` were given. None is as the weights were trained, where that runs no code of a user's."""

    tools: Sequence[Named] | None = None
    environment: GivenEnvironment | None = None
    max_turns: int | None = None
    call_timeout: float = USUAL_TIMEOUT

    def columns(self) -> Sequence[str] | None:
        """Those that the environment names."""
        return None if self.environment is None else Environments(self.environment).columns

    def rollouts(self, voice: Voice) -> Rollouts | None:
        """None for a single answer."""
        trained: dict[str, Any] = voice.description.settings.get("objective", {}).get("init_args", {})
        tools = self.tools
        if tools is None and self.environment is None:
            stored = trained.get("tools") or []
            tools = [name for name in stored if isinstance(name, str) and name in BUILT_IN]
            if len(tools) < len(stored) or trained.get("environment"):
                advice = "Pass them as tools= or environment=, or pass tools=[] for a single answer."
                warnings.warn(f"These weights were trained with tools or an environment. {advice}", stacklevel=5)
        if not tools and self.environment is None:
            if self.max_turns is not None:
                raise UserError("max_turns needs tools or an environment.")
            return None
        max_turns = trained.get("max_turns", USUAL_TURNS) if self.max_turns is None else self.max_turns
        agent = Agent(self.environment, tools or [], max_turns, self.call_timeout, "tools")
        return Rollouts(Rewards([]), 1, 1, stop=trained.get("stop") or [], agent=agent)


def played(
    network: Network, voice: Voice, rollouts: Rollouts, samples: Sequence[Sample], options: Generation
) -> dict[int, Generated]:
    """The last turns, by the rows' numbers."""
    encoder = voice.encoder
    packer = Packer(encoder.frontend, network.backbone.packs_attention)
    repacker = Repacker(packer, _PACK_TOKENS, 0.0, network.model.device, int)

    def drawer(options: Generation, copies: int, goes_on: bool) -> TurnSampler:
        request = Request(encoder.vocabulary, options, [], copies, rated=True)
        return TurnSampler(network, repacker, None, True, request, goes_on)

    max_length = (
        voice.description.settings.get("max_length") or network.model.config.text_config.max_position_embeddings
    )
    prompts = []
    for sample in samples:
        assert sample.exchange and sample.row
        prompts.append(replace(sample, exchange=replace(sample.exchange, columns=sample.row.fields)))
    seeds = [int(torch.randint(1 << 62, ())) if options.temperature else seed_of(item.number) for item in samples]
    answers = rollouts.answers(prompts, seeds, options, Venue(encoder, max_length, drawer))
    return {sample.number: answer for sample, answer in zip(samples, answers, strict=True)}
