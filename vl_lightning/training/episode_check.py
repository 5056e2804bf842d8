"""Tries an agent's environment and tools with a script in the model's place, before the weights load."""

from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from typing import Any, NoReturn

from vl_lightning.data.row import Image, Part
from vl_lightning.data.sample import Sample
from vl_lightning.data.tool_calls import CallFormat
from vl_lightning.datamodule import VLDataModule
from vl_lightning.errors import UserError, require
from vl_lightning.metrics.predictions import answer_to
from vl_lightning.options import Generation
from vl_lightning.rollouts import Drawn, Engine, Episode, Rollouts
from vl_lightning.rollouts.playing import Venue
from vl_lightning.rollouts.tools import Tool
from vl_lightning.training.references import spread_numbers
from vl_lightning.training.reward_check import Findings

_ROWS_TO_RESET = 3
_SOME_VALUES = {"string": "?", "integer": 1, "number": 1, "boolean": True, "array": [], "object": {}}


class _Script(Engine):
    def __init__(self, turns: list[list[int]]) -> None:
        self._turns = iter(turns)

    async def generate(self, prompt: Sample, options: Generation, seed: int, copy: int) -> Drawn:
        return Drawn(next(self._turns)[-options.longest :])


def require_playable(rollouts: Rollouts, data: VLDataModule, split: str) -> None:
    """Refuses an environment that can be reset with none of a few rows."""
    if not rollouts.agent:
        return
    sees_originals = rollouts.agent.sees_originals
    require(
        split != "train" or not sees_originals or not data.transform or data.transform.keeps_boxes,
        f"{''.join(sees_originals[:1])} gets the row's own images, and data.transform may move what the model "
        "sees. Change colours only, as ColorJitter does. If yours moves nothing, set its keeps_boxes = True.",
    )
    dataset = data.dataset(split)
    failures = []
    for number in spread_numbers(dataset, _ROWS_TO_RESET):
        transcript = _played(rollouts, data, split, number, None, Findings()).transcript
        if transcript.ending != "error":
            return
        failures.append(f"{dataset.where(number)}: {transcript.failure}.")
    if failures:
        raise UserError(failures[0])


def check_episode(rollouts: Rollouts, data: VLDataModule, split: str) -> Findings:
    """On the first row. Only an environment's own tools are called, as the others may act on the world."""
    findings = Findings()
    agent = rollouts.agent
    if not agent or not spread_numbers(data.dataset(split), 1):
        return findings
    environments = agent.environments
    action = "?"
    if environments and environments.tools:
        tool = environments.tools[0]
        action = CallFormat(data.encoder.chat.template).written(tool.name, _some_arguments(tool))
    episode = _played(rollouts, data, split, 0, action, findings)
    transcript = episode.transcript
    where = data.dataset(split).where(0)
    lines = [f"An episode of {where}, with a script for the model:"]
    if agent.names:
        lines.append(f"  tools: {', '.join(agent.names)}")
    if environments and episode.answers:
        lines.append(f"  reset: {_shown(transcript.opening)}")
    lines.append(f"  prompt: {len(episode.prompt.input_ids):,} tokens, of data.max_length {data.max_length:,}")
    lines += [f"  {turn.role}: {_shown(turn.parts)}" for turn in transcript.turns]
    findings.lines[:0] = lines
    if transcript.failure:
        remedy = " The model may write anything, so let it bear any action." if episode.answers else ""
        findings.faults.append(f"{where}: {transcript.failure}.{remedy}")
    elif transcript.ending == "length":
        findings.faults.append(f"{where}: its first observation does not fit. Raise data.max_length.")
    return findings


def _played(
    rollouts: Rollouts, data: VLDataModule, split: str, number: int, action: str | None, findings: Findings
) -> Episode:
    """Without an action, the first turn is cut off, so that nothing but `reset` is called."""
    dataset = data.dataset(split)
    prompt = dataset.sample(number)
    vocabulary = data.encoder.vocabulary
    assert rollouts.agent and prompt.exchange
    texts = [action or "?", "".join(prompt.exchange.references[:1]) or "?"]
    ending = [] if action is None else vocabulary.ends[:1]
    turns = [vocabulary.tokenizer.encode(text, add_special_tokens=False) + ending for text in texts]
    brief = copy(rollouts)
    brief.agent = copy(rollouts.agent)
    brief.agent.max_turns = min(rollouts.agent.max_turns, len(turns))
    options = replace(data.generation, max_new_tokens=max(map(len, turns)), stop=[])
    venue = Venue(data.encoder, data.max_length, _no_model)
    with brief.played([prompt], [0], 1, options, venue, _Script(turns)) as [episode]:
        if action is not None and not episode.transcript.failure:
            answer = answer_to(episode.exchange, episode.result(), dataset.where(number))
            rewarded = rollouts.rewards([replace(answer, episode=episode.transcript)])
            values = zip(rollouts.rewards.names, rewarded.values[0], strict=True)
            findings.lines.append("  rewards: " + ", ".join(f"{name} {value:.3g}" for name, value in values))
            findings.faults += rewarded.causes.values()
    return episode


def _no_model(*_: object) -> NoReturn:
    raise NotImplementedError


def _some_arguments(tool: Tool) -> dict[str, Any]:
    parameters = tool.schema["function"]["parameters"]
    arguments = {}
    for name in parameters.get("required", ()):
        parameter = parameters["properties"][name]
        arguments[name] = parameter.get("enum", [_SOME_VALUES.get(str(parameter.get("type")), "?")])[0]
    return arguments


def _shown(parts: Sequence[Part]) -> str:
    return " ".join("<image>" if isinstance(part, Image) else f"{part!r:.120}" for part in parts) or "nothing"
