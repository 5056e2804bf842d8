"""Distillation: at each token of an answer, the student learns the teacher's whole distribution."""

import math
import os
from typing import Literal

import torch
from torch import Tensor

from vl_lightning.errors import require
from vl_lightning.objectives.base import Objective, Policy, Scored, Term, Terms
from vl_lightning.objectives.teacher import Teacher
from vl_lightning.options import require_positive
from vl_lightning.pack import Batch, Pack, StepTotals
from vl_lightning.rewards.weighted import Rewards
from vl_lightning.rollouts import Rollouts

_USUAL_SAMPLE_TOKENS = 256


class Distill(Objective):
    """Teaches the model to predict what a teacher predicts.

    Args:
        teacher: A Hub id or folder: a base model, or a run, adapter or checkpoint. It needs the student's tokenizer.
        beta: 0 is KL(teacher, student), 1 the reverse, and between them the generalised Jensen-Shannon divergence.
        on_policy: Learn on the student's own samples, and not on the data's answers. Rows then need none.
        temperature: Of both distributions, and of the sampling.
        sft_weight: Adds this much of the cross-entropy of the data's answers.
        max_new_tokens: With on_policy, the longest sample. Null: 256.
        teacher_prompt: The teacher's question, such as "{question} Hint: {hint}". Null: the student's.
        teacher_system: Likewise its system turn. Null: the row's, else the one that it was trained with. "": none.
        teacher_max_pixels: Of its images. Null: as it was trained, or for a base model the student's; so too below.
        teacher_min_pixels: Its smaller images are enlarged to this area.
        teacher_video_max_pixels: Its larger frames are shrunk to this area.
        teacher_video_fps: Frames that it takes from each second.
        teacher_video_max_frames: The most frames that it takes from a video.
        teacher_quantization: Null: as it was trained, or on the student's base as the student.
        teacher_base: The base of its adapter, if that is not where the adapter says.
    """

    places = ("teacher", "teacher_base")

    def __init__(
        self,
        teacher: str,
        beta: float = 0.0,
        on_policy: bool = False,
        temperature: float = 1.0,
        *,
        sft_weight: float = 0.0,
        max_new_tokens: int | None = None,
        teacher_prompt: str | None = None,
        teacher_system: str | None = None,
        teacher_max_pixels: int | None = None,
        teacher_min_pixels: int | None = None,
        teacher_video_max_pixels: int | None = None,
        teacher_video_fps: float | None = None,
        teacher_video_max_frames: int | None = None,
        teacher_quantization: Literal["nf4", "int8"] | None = None,
        teacher_base: str | None = None,
    ) -> None:
        require(isinstance(teacher, str | os.PathLike), "model.objective.teacher must be a Hub id or a folder.")
        require(0 <= beta <= 1, f"model.objective.beta is {beta}; it must be from 0 to 1.")
        require_positive("model.objective", temperature=temperature, max_new_tokens=max_new_tokens)
        require(sft_weight >= 0, f"model.objective.sft_weight is {sft_weight}; it must be 0 or more.")
        require(on_policy or not max_new_tokens, "model.objective.max_new_tokens is for on_policy. Remove it.")
        require(
            not (on_policy and sft_weight),
            "model.objective.sft_weight learns the data's answers, and on_policy reads none. Remove one of the two.",
        )
        self.init_args |= {name: os.fspath(self.init_args[name]) for name in self.places if self.init_args.get(name)}
        limits = {
            "max_pixels": teacher_max_pixels,
            "min_pixels": teacher_min_pixels,
            "video_max_pixels": teacher_video_max_pixels,
            "video_fps": teacher_video_fps,
            "video_max_frames": teacher_video_max_frames,
        }
        base = teacher_base and os.fspath(teacher_base)
        self.teacher = Teacher(os.fspath(teacher), base, teacher_quantization, teacher_prompt, teacher_system, limits)
        self.columns = self.teacher.columns
        self.beta = beta
        self.temperature = temperature
        self.sft_weight = sft_weight
        if on_policy:
            self.takes = "prompts"
            self.rollouts = Rollouts(Rewards([]), 1, max_new_tokens or _USUAL_SAMPLE_TOKENS, temperature)

    def prepare(self, batches: list[Batch], policy: Policy) -> None:
        for batch, logits in zip(batches, policy.logits(batches, reference=True), strict=True):
            batch.pack.extras["teacher"] = logits

    def of_logits(self, logits: Tensor, chunk: slice, pack: Pack) -> Tensor:
        of_teacher = pack.extras["teacher"][chunk]
        ids = min(logits.shape[1], of_teacher.shape[1])  # output matrices are padded to different sizes
        student = (logits[:, :ids] / self.temperature).log_softmax(dim=1)
        teacher = (of_teacher[:, :ids] / self.temperature).log_softmax(dim=1)
        if self.beta == 0:
            return _divergence(teacher, student)
        if self.beta == 1:
            return _divergence(student, teacher)
        mixture = torch.logaddexp(teacher + math.log(self.beta), student + math.log(1 - self.beta))
        return self.beta * _divergence(teacher, mixture) + (1 - self.beta) * _divergence(student, mixture)

    def loss(self, scored: Scored, step: StepTotals) -> Terms:
        labels = [row.labels for row in scored.pack.rows]

        def mean(values: Tensor, weight: float) -> Term:
            return Term(scored.by_row(values), labels, step.labels, weight)

        terms = {"distill_loss": mean(scored.of_logits * scored.pack.label_weights, 1.0)}
        if self.sft_weight:
            terms["sft_loss"] = mean(-scored.log_probs * scored.pack.label_weights, self.sft_weight)
        if not self.rollouts:
            terms["token_accuracy"] = mean(scored.correct, 0.0)
        return terms


def _divergence(log_p: Tensor, log_q: Tensor) -> Tensor:
    """KL(p, q) of each line."""
    return (log_p.exp() * (log_p - log_q)).sum(dim=1)
