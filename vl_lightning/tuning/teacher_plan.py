"""All that can be known about a teacher without loading its weights."""

from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any

from transformers import PreTrainedTokenizerBase

from vl_lightning.data.encoding import Encoder
from vl_lightning.data.preprocessing import Preprocessing
from vl_lightning.data.row import Row, Takes
from vl_lightning.data.sample import Sample
from vl_lightning.data.teacher_view import TeacherView
from vl_lightning.errors import UserError, require
from vl_lightning.files import digest, file_digest
from vl_lightning.heads.runner import saved_heads
from vl_lightning.objectives import Objective, Teacher
from vl_lightning.options import LoRA
from vl_lightning.templates import Templates
from vl_lightning.tuning.adapter import WEIGHTS
from vl_lightning.tuning.plan import Tuning
from vl_lightning.tuning.spec import ModelSpec

KEY = "model.objective.teacher"


@dataclass
class _HeadTokens:
    """Stands for a teacher's heads. They do not run, but it was trained with their tokens in its prompts."""

    tokens: tuple[str, ...]
    init_args: dict[str, Any] = field(default_factory=dict)

    def target(self, row: Row) -> None:
        return None


class TeacherPlan:
    """`path` and `base` are those of `teacher`, with a run's folder resolved to its weights."""

    def __init__(self, teacher: Teacher, path: str, base: str | None, student: Tuning, trust_heads: bool) -> None:
        self.teacher = teacher
        self._student = student
        self.spec = spec = ModelSpec(path, base, base_key=f"{KEY}_base", key=KEY)
        spec.require_trained_base()
        inherited = spec.inherited
        require(
            inherited.settings.get("token_loss_weight", 1) > 0 and not inherited.settings.get("embeds"),
            f"The teacher {teacher.path} was trained to embed, or for its heads alone. Give another as {KEY}.",
        )
        heads = saved_heads(inherited.heads, trust_heads) if inherited.new_tokens else {}
        self._head_tokens = tuple(token for head in heads.values() for token in head.tokens)
        inherited.heads = {}
        self.tuning = Tuning(spec, LoRA(), [], [], {}, teacher.quantization, False)
        """Only an adapter's `targets` mean anything."""

    @cached_property
    def shares_base(self) -> bool:
        """Whether it runs on the weights that the student has loaded."""
        student = self._student
        is_same = self.spec.fingerprint == student.spec.fingerprint and self.spec.digest == student.spec.digest
        return is_same and self.teacher.quantization in (None, student.quantization)

    @property
    def quantization(self) -> str | None:
        return self._student.quantization if self.shares_base else self.tuning.quantization

    @property
    def is_trained(self) -> bool:
        return bool(self.spec.inherited.preprocessing)

    def identity(self) -> str:
        """Of its weights, wherever they lie."""
        adapter = self.spec.adapter
        trained = adapter and (file_digest(adapter.folder / WEIGHTS), self.tuning.targets.lora)
        return digest(self.spec.digest, trained, self.quantization)

    def introduction(self, sample: Sample, where: str) -> str:
        """For `check` and the start of a run."""
        assert sample.for_teacher is not None
        held = "runs on the student's base" if self.shares_base else "is loaded beside the student"
        form = f", in {self.quantization}" if self.quantization else ""
        text = (
            f"The teacher {self.spec.weights_folder if self.spec.adapter else self.spec.name} {held}{form}. It reads "
            f"{len(sample.for_teacher.input_ids):,} tokens of {where}, and the student {len(sample.input_ids):,}."
        )
        is_start = self.shares_base and self.spec.weights_folder == self._student.spec.weights_folder
        shown = (self.teacher.prompt, self.teacher.system, *self.teacher.limits.values())
        if is_start and not any(shown) and len(sample.for_teacher.input_ids) == len(sample.input_ids):
            text += " It is the student's own start and sees no more, so it only holds the student where it is."
        return text

    def view(self, student: Tuning, takes: Takes, thinking: bool) -> TeacherView:
        """`student` has the data's pixel limits."""
        try:
            tuning = self.tuning.with_preprocessing(self._preprocessing(student.preprocessing))
            processor = tuning.processor()
        except UserError as error:
            raise UserError(f"For the teacher {self.teacher.path}: {error}") from error
        self._require_same_tokens(student.processor().tokenizer, processor.tokenizer)
        taker = Objective()
        taker.takes = takes
        heads = {"all": _HeadTokens(self._head_tokens)} if self._head_tokens else {}
        encoder = Encoder(
            processor, self.spec.frontend, heads, True, taker, thinking, preprocessing=tuning.preprocessing
        )
        learned = Templates.common_to(self.spec.inherited.templates)
        return TeacherView(encoder, self.teacher.prompt, self.teacher.system, learned.system)

    def _preprocessing(self, of_student: Preprocessing) -> Preprocessing:
        usual = self.tuning.preprocessing
        if not self.is_trained:
            usual = of_student if self.shares_base else replace(of_student, processor_path=None)
        given: dict[str, Any] = {name: value for name, value in self.teacher.limits.items() if value is not None}
        if given:  # or a long row would shrink again
            usual = replace(usual, fit_tokens=None)
        return Preprocessing(**asdict(usual) | given)

    def _require_same_tokens(self, student: PreTrainedTokenizerBase, teacher: PreTrainedTokenizerBase) -> None:
        """A later generation may have further special tokens, at ids that the earlier one leaves spare."""
        name = self.teacher.path
        ours = student.get_vocab()
        theirs = teacher.get_vocab()
        of_heads = {*self._head_tokens, *(token for head in self._student.heads.values() for token in head.tokens)}
        if lacking := [token for token in self.tuning.tokens if token not in ours and token not in of_heads]:
            raise UserError(f"The teacher {name} has the new tokens {lacking}. Give them as model.new_tokens too.")
        if lacking := [token for token in self._student.tokens if token not in theirs and token not in of_heads]:
            raise UserError(f"The teacher {name} lacks the student's new tokens {lacking}. Train it with them first.")
        special = student.get_added_vocab().keys() | teacher.get_added_vocab().keys()
        by_id = {number: token for token, number in theirs.items()}
        differing = [token for token in ours.keys() ^ theirs.keys() if token not in special]
        for token, number in ours.items():
            is_spare = token in of_heads and by_id.get(number, token) in of_heads
            if not is_spare and (theirs.get(token, number) != number or by_id.get(number, token) != token):
                differing.append(token)
        if differing:
            token = min(differing)
            raise UserError(
                f"The teacher {name} has another tokenizer than the student {self._student.spec.name}: {token!r} has "
                f"the id {ours.get(token)} for the student and {theirs.get(token)} for the teacher. Use a teacher with "
                "the same tokenizer, or let this one write answers with `predict`, and train on those."
            )
