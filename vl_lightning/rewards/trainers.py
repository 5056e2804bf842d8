"""Rewards that were written for other trainers, called as those would call them."""

import inspect
import sys
from collections.abc import Awaitable, Mapping, Sequence
from copy import deepcopy
from numbers import Real
from types import SimpleNamespace
from typing import Any

from vl_lightning.data.row import Image, Video
from vl_lightning.errors import UserError
from vl_lightning.metrics import Answer
from vl_lightning.metrics.calling import WrongResult
from vl_lightning.metrics.judge import without_secrets
from vl_lightning.rewards.base import KEY, Reward, Step
from vl_lightning.rewards.finding import Found, Named, find
from vl_lightning.rewards.functions import OF_EPISODES, FunctionReward, Parameters, Pictures


def from_trl(function: Named) -> Reward:
    """A reward function of TRL's `GRPOTrainer`."""
    return _Trl(find(function))


def from_swift(function: Named, *, args: Any = None) -> Reward:
    """An ORM class of ms-swift, or an object of one. `args` has the training arguments that the class reads."""
    found = find(function)
    stored = {"from_swift": found.stored}
    if isinstance(args, Mapping):
        stored["args"] = without_secrets(args)
    if isinstance(found.function, type):
        arguments = SimpleNamespace(**args or {}) if isinstance(args, Mapping | None) else args
        try:
            found = found._replace(function=found.function(**Parameters(found.function).chosen({"args": arguments})))
        except (AttributeError, TypeError) as error:
            raise UserError(f"{KEY}: cannot make {found.name} ({error}). Give what it reads under `args`.") from error
    return _Swift(found._replace(stored=stored), by_position=1)


def from_verl(function: Named, **options: Any) -> Reward:
    """A `compute_score` of verl. The `options` are its `reward_kwargs`."""
    return _Verl("from_verl", find(function), options)


def from_easyr1(function: Named, **options: Any) -> Reward:
    """A `compute_score` of EasyR1. The `options` are its `reward_function_kwargs`."""
    return _EasyR1("from_easyr1", find(function), options)


class _Trl(FunctionReward):
    given = (*FunctionReward.given, "image", "trainer_state", "log_extra", "log_metric")

    def __init__(self, found: Found) -> None:
        super().__init__(found._replace(stored={"from_trl": found.stored}))
        self._wants_messages = "dict" in self.parameters.annotations.get("completions", "").lower()

    def grade(self, answers: Sequence[Answer], step: Step) -> Any:
        arguments = self.columns_of(answers)
        if "image" in self.parameters.names:
            arguments["image"] = list(Pictures(answers, only_first=True))
        elif "images" in arguments:
            arguments["image"] = Pictures(answers, only_first=True)
        exchanges = [self._exchange(answer) for answer in answers]
        arguments |= {
            "prompts": [prompt for prompt, _ in exchanges],
            "completions": [completion for _, completion in exchanges],
            "completion_ids": [list(answer.ids) for answer in answers],
            "references": [list(answer.references) for answer in answers],
            "trainer_state": step,
            "log_extra": lambda column, values: None,  # for TRL's table of completions
            "log_metric": lambda name, value: step.log(f"{self.name}/{name}", value),
        }
        return self.function(**self.parameters.chosen(arguments))

    def _exchange(self, answer: Answer) -> tuple[Any, Any]:
        """TRL gives texts where a record's `prompt` is a text, and otherwise messages."""
        prompt = answer.columns.get("prompt")
        played = answer.episode.messages if answer.episode else []
        if isinstance(prompt, str) and not self._wants_messages and len(played) < 2:
            return answer.question, answer.prediction
        asked = _messages(answer, with_tags=False)[: len(answer.turns) - max(len(played) - 1, 0)]
        completion = played or [{"role": "assistant", "content": answer.prediction}]
        return deepcopy(prompt) if isinstance(prompt, list) else asked, completion

    def advice(self, error: BaseException | None) -> str:
        if "string indices" in str(error):
            return "As in TRL, it gets texts for rows whose `prompt` is a text. Write `prompt` as a list of messages."
        return ""


class _Swift(FunctionReward):
    given = ("images", "messages", "trainer_state", "response_token_ids", *OF_EPISODES)

    def grade(self, answers: Sequence[Answer], step: Step) -> Any:
        arguments = self.columns_of(answers)
        arguments.pop("completions", None)
        arguments |= {
            "messages": [
                [*_messages(answer, with_tags=True), {"role": "assistant", "content": answer.prediction}]
                for answer in answers
            ],
            "response_token_ids": [list(answer.ids) for answer in answers],
            "trainer_state": step,
        }
        return self.function([answer.prediction for answer in answers], **self.parameters.chosen(arguments))

    def advice(self, error: BaseException | None) -> str:
        return "Give the training arguments that it reads under `args`." if "SimpleNamespace" in str(error) else ""


class _ComputeScore(Reward):
    """Its result for a sample is a number, or a dict whose other numbers are logged."""

    compares = True
    score_key: str

    def __init__(self, wrapper: str, found: Found, options: dict[str, Any]) -> None:
        self.function = found.function
        self.options = options
        self.name = found.name
        self.stored = {wrapper: found.stored} | without_secrets(options)

    def call(self, answers: Sequence[Answer]) -> Any:
        raise NotImplementedError

    def grade(self, answers: Sequence[Answer], step: Step) -> Any:
        if inspect.iscoroutinefunction(self.function):
            return self._awaited(answers, step, None)
        result = self.call(answers)
        return self._awaited(answers, step, result) if inspect.isawaitable(result) else self._values(result, step)

    async def _awaited(self, answers: Sequence[Answer], step: Step, started: Awaitable[Any] | None) -> list[Any]:
        return self._values(await (started or self.call(answers)), step)

    def _values(self, result: Any, step: Step) -> list[Any]:
        if not self.one_by_one and not isinstance(result, list | tuple):
            raise WrongResult(f"it gave {result!r:.80}, and not a list")
        return [self._value(item, step) for item in ([result] if self.one_by_one else result)]

    def _value(self, result: Any, step: Step) -> Any:
        if not isinstance(result, Mapping):
            return result
        if self.score_key not in result:
            raise WrongResult(f"it gave a dict with no {self.score_key!r}")
        for key, value in result.items():
            if key != self.score_key and isinstance(value, Real):
                step.log(f"{self.name}/{key}", float(value))
        return result[self.score_key]


class _Verl(_ComputeScore):
    columns = ("data_source", "extra_info", "reward_model")
    one_by_one = True
    score_key = "score"

    def call(self, answers: Sequence[Answer]) -> Any:
        [answer] = answers
        arguments = {
            "data_source": answer.columns.get("data_source"),
            "solution_str": answer.prediction,
            "ground_truth": _ground_truth(answer),
            "extra_info": deepcopy(answer.columns.get("extra_info") or {}),
        }
        return self.function(**Parameters(self.function).chosen(arguments), **self.options)


class _EasyR1(_ComputeScore):
    score_key = "overall"

    def __init__(self, wrapper: str, found: Found, options: dict[str, Any]) -> None:
        super().__init__(wrapper, found, options)
        function = inspect.unwrap(getattr(found.function, "func", found.function))
        names = getattr(function, "__globals__", None) or vars(sys.modules[function.__module__])
        self.one_by_one = names.get("REWARD_TYPE") == "sequential"

    def call(self, answers: Sequence[Answer]) -> Any:
        inputs = [
            {"response": answer.prediction, "response_length": len(answer.ids), "ground_truth": _ground_truth(answer)}
            for answer in answers
        ]
        return self.function(inputs[0] if self.one_by_one else inputs, **self.options)


def _ground_truth(answer: Answer) -> Any:
    """As the record has it, which may be an object."""
    match answer.columns:
        case {"reward_model": {"ground_truth": value}} | {"ground_truth": value} if value is not None:
            return deepcopy(value)
        case {"answer": value} | {"solution": value} if value is not None and not answer.options:
            return deepcopy(value)
    return next(iter(answer.references), None)


def _messages(answer: Answer, with_tags: bool) -> list[dict[str, str]]:
    tags: dict[type, str] = {Image: "<image>", Video: "<video>"} if with_tags else {}
    messages = []
    for turn in answer.turns:
        texts = [part if isinstance(part, str) else tags.get(type(part), "") for part in turn.parts]
        messages.append({"role": str(turn.role), "content": "".join(texts)})
    return messages
