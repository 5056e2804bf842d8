"""A user's function that takes lists, with an item for each sample."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import PIL.Image

from vl_lightning.errors import require
from vl_lightning.metrics import Answer
from vl_lightning.metrics.calling import WrongResult
from vl_lightning.rewards.base import KEY, Reward, Step
from vl_lightning.rewards.finding import Found

OF_EPISODES = ("episodes", "environments")
_REFERENCE_NAMES = {"references", "reference", "solution", "answer", "answers", "ground_truth", "reward_model"}


class Pictures(Sequence[Any]):
    """Each sample's images. They are decoded on first use, once for a row."""

    def __init__(self, answers: Sequence[Answer], only_first: bool = False) -> None:
        self._answers = answers
        self._only_first = only_first
        self._decoded: dict[int, list[PIL.Image.Image]] = {}

    def __len__(self) -> int:
        return len(self._answers)

    def __getitem__(self, place: Any) -> Any:
        if isinstance(place, slice):
            return [self[number] for number in range(len(self))[place]]
        answer = self._answers[place]
        row = id(answer.turns)
        if row not in self._decoded:
            self._decoded[row] = answer.images()
        images = [image.copy() for image in self._decoded[row]]  # a reward may draw on them
        return next(iter(images), None) if self._only_first else images


class Parameters:
    """What a function asks for."""

    def __init__(self, function: Callable[..., Any], by_position: int = 0) -> None:
        """The first `by_position` are not given by name."""
        parameters = list(inspect.signature(function).parameters.values())
        self.takes_all = any(item.kind == item.VAR_KEYWORD for item in parameters)
        named = [item for item in parameters if item.kind not in (item.VAR_KEYWORD, item.VAR_POSITIONAL)][by_position:]
        self.annotations = {item.name: str(item.annotation) for item in named}
        self.names = list(self.annotations)
        self.required = [item.name for item in named if item.default is item.empty]

    def chosen(self, arguments: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in arguments.items() if self.takes_all or name in self.names}


class FunctionReward(Reward):
    given: Iterable[str] = ("completions", "completion_ids", "prompts", "references", "images", *OF_EPISODES)
    """The arguments that are no columns."""

    def __init__(self, found: Found, by_position: int = 0) -> None:
        require(
            not isinstance(found.function, type),
            f"{KEY}: {found.name} is a class. If it was written for ms-swift, wrap it: from_swift({found.name}), or "
            "{from_swift: its.path} in a config. Otherwise give an object of it, or class_path and init_args.",
        )
        self.function = found.function
        self.name = found.name
        self.stored = found.stored
        self.parameters = Parameters(found.function, by_position)
        self.columns = [name for name in self.parameters.names if name not in self.given]
        self.required = [name for name in self.parameters.required if name not in self.given]
        self.reads_episodes = any(name in OF_EPISODES for name in self.parameters.names)
        self.compares = bool(_REFERENCE_NAMES.intersection(self.parameters.names))

    def grade(self, answers: Sequence[Answer], step: Step) -> Any:
        arguments = {
            "completions": [answer.prediction for answer in answers],
            "completion_ids": [list(answer.ids) for answer in answers],
            "prompts": [answer.question for answer in answers],
            "references": [list(answer.references) for answer in answers],
        }
        return self.function(**self.parameters.chosen(self.columns_of(answers) | arguments))

    def columns_of(self, answers: Sequence[Answer]) -> dict[str, Any]:
        """With None for a row that lacks one."""
        names = dict.fromkeys([*(name for answer in answers for name in answer.columns), *self.required])
        columns: dict[str, Any] = {name: [answer.columns.get(name) for answer in answers] for name in names}
        if any(answer.episode for answer in answers) or self.reads_episodes:
            columns["episodes"] = [answer.episode for answer in answers]
            columns["environments"] = [answer.episode and answer.episode.environment for answer in answers]
        has_media = any(not isinstance(part, str) for answer in answers for turn in answer.turns for part in turn.parts)
        if "images" in self.parameters.names:
            columns["images"] = list(Pictures(answers))
        elif has_media:
            columns["images"] = Pictures(answers)
        if "image" in self.parameters.names and not any(
            columns.get("image", ())
        ):  # the record holds the picture itself
            columns["image"] = list(Pictures(answers, only_first=True))
        return columns

    def advice(self, error: BaseException | None) -> str:
        if error and not isinstance(error, TypeError | LookupError | AttributeError | WrongResult):
            return ""
        names = set(self.parameters.names)
        if "solution_str" in names:
            return _wrap("verl")
        if names & {"reward_inputs", "reward_input"}:
            return _wrap("EasyR1")
        if any(base.__name__.endswith("ORM") for base in type(self.function).__mro__):
            return _wrap("ms-swift")
        takes_messages = "dict" in self.parameters.annotations.get("completions", "").lower()
        if takes_messages or names & {"log_extra", "log_metric"} or "string indices" in str(error):
            return _wrap("TRL")
        if error is None and names & {"completions", "completion_ids"} and not names & {"trainer_state", "messages"}:
            return ""
        return "If it was written for another trainer, wrap it in from_trl, from_swift, from_verl or from_easyr1."


def _wrap(trainer: str) -> str:
    wrapper = f"from_{trainer.removeprefix('ms-').lower()}"
    return (
        f"It seems written for {trainer}: wrap it in vl_lightning.rewards.{wrapper}, "
        f"or write {{{wrapper}: its.path}} in a config."
    )
