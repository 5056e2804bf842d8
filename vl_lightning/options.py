"""The option groups. Each field's docstring is its `--help` text."""

import dataclasses
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, TypedDict, TypeVar, cast, get_type_hints

from vl_lightning.errors import UserError, did_you_mean, require, require_choice
from vl_lightning.json_schema import Schema, as_schema

LORA_PARTS = ("language", "vision", "merger")
PARTS = (*LORA_PARTS, "embeddings")
USUAL_ANSWER_TOKENS = 256

Options = TypeVar("Options")

if TYPE_CHECKING:
    GivenSchema = Schema | str | type | None
else:
    # Shown `type`, the command line's parser would import any name. Shown `Any`, it would read "no" as false.
    GivenSchema = dict | str | None


def as_options(kind: type[Options], value: Any, key: str) -> Options:
    """Takes an option group as its dataclass or as a dict, as YAML gives it."""
    if isinstance(value, kind):
        return value
    require(isinstance(value, Mapping), f"{key} should be a {kind.__name__} or a dict, not {value!r}.")
    known = [item.name for item in dataclasses.fields(kind)]  # type: ignore[arg-type]
    for name in value:
        require(name in known, f"{key}.{name} is not a setting.{did_you_mean(str(name), known)}")
    try:
        return kind(**value)
    except TypeError as error:
        raise UserError(f"{key}: {error}.") from error


def as_plain(value: Any) -> Any:
    """As JSON values, for loggers."""

    def plain(item: Any) -> Any:
        return dataclasses.asdict(item) if dataclasses.is_dataclass(item) and not isinstance(item, type) else str(item)

    return json.loads(json.dumps(value, default=plain))


def require_positive(prefix: str, **values: float | None) -> None:
    for name, value in values.items():
        require(value is None or value > 0, f"{prefix}.{name} is {value}; it must be above 0.")


@dataclass(frozen=True)
class LoRA:
    """Low-rank adapters."""

    r: int = 16
    """Rank."""
    alpha: float = 32
    """The update is scaled by alpha / r."""
    dropout: float = 0.0
    """Dropout on the adapters' input."""
    bias: Literal["none", "all", "lora_only"] = "none"
    """Which biases train too."""
    parts: list[str] = field(default_factory=lambda: ["language"])
    """Where adapters go: language, vision, merger."""
    modules: list[str] | None = None
    """Only these linear layers of the parts, by the end of their names or a glob (q_proj, layers.0.*). Null: all."""
    exclude: list[str] = field(default_factory=list)
    """Linear layers to leave out, named as in `modules`."""
    experts: bool = False
    """Also adapt the routed experts of a mixture-of-experts model."""
    dora: bool = False
    """Use DoRA: train each weight's magnitude apart from its direction."""
    rslora: bool = False
    """Use rsLoRA: scale by alpha / sqrt(r)."""

    def __post_init__(self) -> None:
        require_positive("model.lora", r=self.r, alpha=self.alpha)
        require(0 <= self.dropout < 1, f"model.lora.dropout is {self.dropout}; it must be from 0 to below 1.")
        require_choice("model.lora.bias", self.bias, ("none", "all", "lora_only"))
        require(self.parts, "model.lora.parts is empty. Name a part, or set model.lora to null for no LoRA.")
        for part in self.parts:
            require_choice("model.lora.parts", part, LORA_PARTS)
        if self.experts:
            require("language" in self.parts, "model.lora.experts needs 'language' in model.lora.parts.")
            require(
                not self.dropout and not self.dora,
                "PEFT adapts fused experts without dropout or DoRA. With model.lora.experts, "
                "set model.lora.dropout to 0 and model.lora.dora to false.",
            )


@dataclass(frozen=True)
class Optimizer:
    """The optimizer and its rates. A rate left null falls back to `lr`."""

    name: str = "adamw"
    """adamw, adam, sgd, adamw_8bit, or the class path of any torch optimizer."""
    lr: float = 1e-4
    """Peak learning rate."""
    weight_decay: float = 0.0
    """Weight decay. Norms and biases never decay."""
    lora_lr: float | None = None
    """Rate of LoRA weights, in parts that have no rate of their own."""
    head_lr: float | None = None
    """Rate of task heads."""
    vision_lr: float | None = None
    """Rate of the vision tower, its LoRA weights included."""
    merger_lr: float | None = None
    """Rate of the mergers, their LoRA weights included."""
    betas: tuple[float, float] = (0.9, 0.999)
    """Adam's decay rates."""
    eps: float = 1e-8
    """Adam's epsilon."""
    momentum: float = 0.0
    """SGD's momentum."""
    init_args: dict[str, Any] = field(default_factory=dict)
    """Further arguments of the optimizer class."""

    def __post_init__(self) -> None:
        if "." not in self.name:
            require_choice("model.optimizer.name", self.name, ("adamw", "adam", "sgd", "adamw_8bit"))
        for key in ("lr", "weight_decay", "lora_lr", "head_lr", "vision_lr", "merger_lr", "eps", "momentum"):
            value = getattr(self, key)
            require(value is None or value >= 0, f"model.optimizer.{key} is {value}; it must be 0 or more.")
        require(all(0 <= beta < 1 for beta in self.betas), "model.optimizer.betas must be from 0 to below 1.")
        require(
            not self.momentum or self.name == "sgd",
            "model.optimizer.momentum is for sgd. Use model.optimizer.betas or model.optimizer.init_args instead.",
        )


@dataclass(frozen=True)
class Scheduler:
    """The learning-rate schedule, stepped once per optimizer step."""

    name: Literal["constant", "linear", "cosine", "plateau"] = "cosine"
    """The shape after warm-up. `plateau` cuts the rate when a validation metric stops improving."""
    warmup: float = 0.03
    """Steps if 1 or more, else a fraction of all steps."""
    monitor: str = "val/loss"
    """plateau: the metric to watch."""
    mode: Literal["auto", "min", "max"] = "auto"
    """plateau: the better direction. auto: min for losses and errors, else max."""
    patience: int = 2
    """plateau: validations without improvement that are let pass before a cut."""
    factor: float = 0.5
    """plateau: each cut multiplies the rates by this."""

    def __post_init__(self) -> None:
        require_choice("model.scheduler.name", self.name, ("constant", "linear", "cosine", "plateau"))
        require_choice("model.scheduler.mode", self.mode, ("auto", "min", "max"))
        require(self.warmup >= 0, f"model.scheduler.warmup is {self.warmup}; it must be 0 or more.")
        require(self.patience >= 0, f"model.scheduler.patience is {self.patience}; it must be 0 or more.")
        require(0 < self.factor < 1, f"model.scheduler.factor is {self.factor}; it must be between 0 and 1.")


@dataclass(frozen=True)
class Generation:
    """How answers are generated for metrics and predictions."""

    max_new_tokens: int | None = None
    """The longest answer. Null: as the weights were validated; in training, enough for the data's or GRPO's answers."""
    temperature: float = 0.0
    """0 is greedy; above 0 samples."""
    top_p: float = 1.0
    """When sampling, keep the likeliest tokens up to this probability."""
    top_k: int = 0
    """When sampling, keep this many tokens. 0: all."""
    repetition_penalty: float = 1.0
    """Above 1 discourages tokens that have occurred."""
    thinking: bool = False
    """Let a model with a thinking template reason before it answers."""
    stop: list[str] = field(default_factory=list)
    """An answer ends before the first of these texts."""
    answers: int = 1
    """How many `predict` draws for each row. More than one needs a temperature."""
    json_schema: GivenSchema = None
    """After any reasoning, an answer is JSON that fits this: a schema, a .json file, or in Python a pydantic class."""

    def __post_init__(self) -> None:
        require_positive(
            "model.generation", max_new_tokens=self.max_new_tokens, repetition_penalty=self.repetition_penalty
        )
        require_positive("model.generation", answers=self.answers)
        require(self.answers == 1 or self.temperature, "model.generation.answers needs a temperature above 0.")
        is_list = isinstance(self.stop, list | tuple) and all(isinstance(text, str) and text for text in self.stop)
        require(is_list, "model.generation.stop must be a list of texts, none of them empty.")
        require(self.temperature >= 0 and self.top_k >= 0, "model.generation.temperature and top_k must be 0 or more.")
        require(0 < self.top_p <= 1, f"model.generation.top_p is {self.top_p}; it must be above 0 and at most 1.")
        if self.json_schema is not None:
            object.__setattr__(self, "json_schema", as_schema(self.json_schema))
            require(not self.stop, "An answer with a json_schema ends with its JSON. Set model.generation.stop to [].")

    @property
    def longest(self) -> int:
        return self.max_new_tokens or USUAL_ANSWER_TOKENS

    @property
    def schema(self) -> Schema | None:
        """`json_schema`, which is a dict however it was given."""
        return cast(Schema | None, self.json_schema)

    def or_stop(self, texts: list[str]) -> "Generation":
        """With these stop texts, unless its own or a schema end an answer."""
        return self if self.stop or self.schema is not None else dataclasses.replace(self, stop=list(texts))

    def stored(self) -> dict[str, Any]:
        """As a run's files have it. They name a schema only where there is one."""
        return {name: value for name, value in vars(self).items() if name != "json_schema" or value is not None}


if TYPE_CHECKING:
    GivenGeneration = Generation | Mapping[str, Any] | None
else:
    # Shown the dataclass, the command line's parser would fill in its defaults, and they would hide the weights' own.
    GenerationKeys = TypedDict("GenerationKeys", get_type_hints(Generation), total=False)
    GivenGeneration = GenerationKeys | None


def given_generation(value: GivenGeneration) -> dict[str, Any]:
    """The fields that the user has set: of a dict its keys, and of a `Generation` all. A null schema is none."""
    fields = dataclasses.asdict(as_options(Generation, value or {}, "model.generation"))
    given = value.stored() if isinstance(value, Generation) else value or {}
    return {name: fields[name] for name in given if fields[name] is not None or name == "json_schema"}


def generation_over(stored: Mapping[str, Any], given: Mapping[str, Any], key: str) -> Generation:
    """What is not given is as the weights were validated. A given schema takes the place of their stop texts."""
    if given.get("json_schema") is not None:
        stored = {**stored, "stop": []}
    return as_options(Generation, {**stored, **given}, key)


@dataclass(frozen=True)
class Source:
    """One source of rows."""

    path: str
    """A file, folder, glob, Hub dataset id, preset file, or "synthetic". In Python also the records themselves."""
    media_root: str | None = None
    """The folder that relative media paths start from. Null: the data file's folder, then the working folder."""
    weight: float = 1.0
    """How often each training row comes in an epoch: 2 is twice, 0.5 is another half of the rows each epoch."""
    type: str | None = None
    """The data type of these rows, for `group_by_type`. Null: text, image or video, row by row."""
    columns: dict[str, str] = field(default_factory=dict)
    """Our key: the name that it has in this source, e.g. {question: problem}. Dots reach into objects."""
    name: str | None = None
    """The name in logs and scores. Null: the file's name."""
    split: str | None = None
    """The split of a Hub dataset or `datasets` folder. Null: train, validation or test, by where it is used."""
    subset: str | None = None
    """The configuration of a Hub dataset."""
    prompt: str | None = None
    """The question, with each {key} filled from the record. {key:lower} gives it in lower case."""
    system: str | None = None
    """Likewise the system turn."""
    answer: str | None = None
    """Likewise the answer."""
    score_by: str | None = None
    """Also score the rows apart for each value of this key, as val/<value>/<metric>."""
    records: str | None = None
    """The list in a JSON object that holds the rows, e.g. data.rows, or a workbook's sheet. Null: the only one."""
    ignore: list[str] = field(default_factory=list)
    """Keys that mean nothing here."""
    revision: str | None = None
    """The branch, tag or commit of a Hub dataset. Null: the newest."""
    box_format: Literal["xywh", "xyxy", "cxcywh"] | None = None
    """What the four numbers of an `objects` column's boxes are. Null: whichever fits the images and the areas."""

    def __post_init__(self) -> None:
        require_choice("A source's box_format", self.box_format or "xywh", ("xywh", "xyxy", "cxcywh"))
        texts = (self.prompt, self.system, self.answer, self.score_by, self.records)
        require(
            all(isinstance(text, str | None) for text in texts),
            f"In the source {self.path}, prompt, system, answer, score_by and records must be text. In YAML, put a "
            'template in quotes: "{question}".',
        )
        require(isinstance(self.ignore, list | tuple), f"The `ignore` of {self.path} must be a list, such as [source].")
        require(self.weight > 0, f"The weight of {self.path} is {self.weight}; it must be above 0.")


@dataclass(frozen=True)
class Synthetic:
    """The rows of the source "synthetic": random tokens and pixels."""

    count: int = 256
    """Number of rows."""
    length: int = 256
    """Tokens in each row, media included."""
    grid: tuple[int, int, int] = (2, 8, 8)
    """Patches in time, height and width. Images have one step in time."""
    kinds: list[str] = field(default_factory=lambda: ["image"])
    """The kinds of row, taken in turn: image, video, text."""
    seed: int = 0
    """With the row's number, this decides its content."""

    def __post_init__(self) -> None:
        require_positive("data.synthetic", count=self.count, length=self.length, grid=min(self.grid))
        require(self.seed >= 0, f"data.synthetic.seed is {self.seed}; it must be 0 or more.")
        require(self.kinds, "data.synthetic.kinds is empty; name image, video or text.")
        for kind in self.kinds:
            require_choice("data.synthetic.kinds", kind, ("image", "video", "text"))


@dataclass(frozen=True)
class Checkpointing:
    """When to save and what to keep. The last step is always saved."""

    every_n_steps: int | None = 500
    """Save every so many optimizer steps."""
    every_n_epochs: int | None = None
    """Save every so many epochs."""
    every_n_minutes: float | None = None
    """Save when the last save is this old."""
    keep: int = 3
    """How many of the newest checkpoints to keep. The best one is kept besides."""
    weights_only: bool = False
    """Leave out the optimizer's state. A run cannot resume from such a checkpoint."""
    monitor: str | None = None
    """Keep the checkpoint with the best value of this metric, e.g. val/loss."""
    mode: Literal["auto", "min", "max"] = "auto"
    """The better direction of `monitor`. auto: min for losses and errors, else max."""
    patience: int | None = None
    """Stop after this many validations in a row without a better `monitor`."""
    use_best: bool | None = None
    """Whether the run's result is the best checkpoint, and not the last step. Null: true if there is a monitor."""

    def __post_init__(self) -> None:
        require_positive(
            "checkpoint",
            every_n_steps=self.every_n_steps,
            every_n_epochs=self.every_n_epochs,
            every_n_minutes=self.every_n_minutes,
            keep=self.keep,
            patience=self.patience,
        )
        require_choice("checkpoint.mode", self.mode, ("auto", "min", "max"))
        require(
            self.monitor or not (self.patience or self.use_best),
            "checkpoint.patience and checkpoint.use_best need checkpoint.monitor, e.g. val/loss.",
        )


@dataclass(frozen=True)
class Hub:
    """Uploads to the Hugging Face Hub."""

    repo_id: str | None = None
    """Push the result to this model repository. Null: upload nothing."""
    private: bool = True
    """Create the repository as private."""
    checkpoints: bool = False
    """Also push each checkpoint."""

    def __post_init__(self) -> None:
        require(self.repo_id or not self.checkpoints, "hub.checkpoints needs hub.repo_id.")
