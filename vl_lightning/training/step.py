"""Rows -> samples -> packs -> the model's outputs. Only this reads what an objective needs, and keeps ranks in step."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from vl_lightning.batching.items import spread_items
from vl_lightning.batching.pace import run_seed
from vl_lightning.batching.packing import Packer
from vl_lightning.batching.repacking import Repacker
from vl_lightning.data.sample import Sample
from vl_lightning.datamodule import VLDataModule
from vl_lightning.files import seed_of
from vl_lightning.model.log_probs import Reader
from vl_lightning.model.network import Network, Outputs
from vl_lightning.model.sampling import Request
from vl_lightning.model.turns import TurnSampler
from vl_lightning.objectives import Term, Terms
from vl_lightning.options import Generation
from vl_lightning.pack import Batch, Generated, Pack, StepTotals, upload
from vl_lightning.rollouts import Rollouts, Weights
from vl_lightning.rollouts.playing import Moment, Venue
from vl_lightning.strategies.frozen import FrozenModel
from vl_lightning.strategies.placement import Placement, from_every_rank
from vl_lightning.strategies.reference import Reference, StartingWeights
from vl_lightning.training.gallery import write_samples
from vl_lightning.training.output import Output
from vl_lightning.training.policy import StepPolicy, scored
from vl_lightning.training.settings import Settings
from vl_lightning.training.tally import Tally
from vl_lightning.training.teaching import Teaching

_STEPS_BETWEEN_SAMPLES = 25


@dataclass
class Step:
    """The work on one split's packs."""

    split: str
    network: Network
    settings: Settings
    data: VLDataModule
    placement: Placement
    reference: Reference | None
    tally: Tally
    state: dict[str, Tensor]
    """The objective's, which lasts from step to step."""
    save_weights: Callable[[Path], None]

    def prepare(self, batch: Batch) -> None:
        """The first batch of a group brings all of them. They get their answers, or their final packs."""
        batches = batch.group
        batch.group = []
        if not batches:
            return
        was_training = self.network.training
        try:
            with torch.no_grad():
                self.network.eval()
                self._prepare(batches)
        finally:
            self.network.train(was_training)
            torch.clear_autocast_cache()  # its copies of the weights have no gradient

    def outputs(self, batch: Batch, with_hidden: bool = False) -> Outputs:
        objective = self.settings.objective
        has_loss = self.split != "predict" and batch.rewards is None
        reader = partial(objective.of_logits, pack=batch.pack) if has_loss and objective.reads_logits else None
        return self._pass(batch.pack, with_hidden=with_hidden, reader=reader)

    def objective_terms(self, batch: Batch, outputs: Outputs) -> Terms:
        if batch.rewards is None:
            return self.settings.objective.loss(scored(batch.pack, outputs), batch.step)
        terms = {}
        for name, by_place in batch.rewards.items():
            values = by_place[[row.place for row in batch.pack.rows]]
            sums = upload(np.nan_to_num(values), batch.pack.input_ids.device)
            terms[name] = Term(sums, list(~np.isnan(values)), 1, weight=0.0)
        return terms

    @property
    def _is_training(self) -> bool:
        return self.split == "train"

    @property
    def _keeps_features(self) -> bool:
        """They serve the later passes too, unless those need a gradient, or other weights, in the tower."""
        return self.network.tower.is_frozen or not (self._is_training or isinstance(self.reference, StartingWeights))

    @property
    def _temperature(self) -> float:
        rollouts = self.settings.objective.rollouts
        return rollouts.temperature if rollouts else 1.0

    def _pass(self, pack: Pack, keep: bool = False, with_hidden: bool = False, reader: Reader | None = None) -> Outputs:
        return self.network(
            pack=pack,
            cache=self.data.feature_caches.get(self.split),
            predict=not self._is_training,
            temperature=self._temperature,
            keep=keep,
            with_hidden=with_hidden,
            reader=reader,
        )

    @cached_property
    def _repacker(self) -> Repacker:
        data = self.data
        device = self.placement.strategy.root_device
        return Repacker(data.packer(self.split), data.max_pack_tokens, data.prefix_cost, device, self._largest)

    def _largest(self, number: int) -> int:
        """Ranks that shard the weights gather them together, so each makes as many calls as the busiest."""
        return max(from_every_rank(number)) if self.placement.shards_weights else number

    def _prepare(self, batches: list[Batch]) -> None:
        objective = self.settings.objective
        if batches[0].pack.prompts:
            self._answer(batches)
        if self.split == "predict" and not self.data.needs.sends_samples("predict"):
            return
        for batch in batches:
            self._repacker.take_media(batch.pack)
        if objective.takes == "matches":
            least = self.data.pace.given_accumulation if self._is_training else 1
            spread_items(batches, self._repacker, least, self.data.trainer.global_rank, from_every_rank)
        if objective.rollouts and self.split == "predict":
            self._play(objective.rollouts, batches)
            return
        if objective.rollouts and not self._is_training:
            self._judge(objective.rollouts, batches)
            if objective.rollouts.rewards.each:  # they score it, in place of the loss
                return
        elif objective.rollouts:
            self._roll_out(objective.rollouts, batches)
        rows = len(self.data.dataset(self.split))
        rows_change = self._is_training and self.data.transform is not None
        reference = self._teaching(self.reference) if isinstance(self.reference, FrozenModel) else self.reference
        models = (self.network, self._look, self._repacker, reference, self.placement)
        policy = StepPolicy(self._is_training, self.state, rows, rows_change, self.tally.figures, *models)
        objective.prepare(batches, policy)

    def _teaching(self, teacher: FrozenModel) -> Teaching:
        data = self.data
        assert data.needs.teacher is not None
        spec = data.needs.teacher.spec
        shares_prefixes = data.share_prefixes and spec.family.shares_prefixes
        packer = Packer(spec.frontend, shares_prefixes)
        repacker = Repacker(packer, data.max_pack_tokens, spec.family.prefix_cost, teacher.device, self._largest)
        return Teaching(teacher, repacker, self._repacker, data.teacher_caches.get(self.split), self._temperature)

    def _look(self, pack: Pack) -> Outputs:
        if pack.rows or self.placement.shards_weights:
            return self._pass(pack, keep=self._keeps_features)
        return self.network.nothing(pack.input_ids.device)

    def _answer(self, batches: list[Batch]) -> None:
        """The prompts that the loader has packed."""
        seeds = []
        for batch in batches:
            numbers = {row.place: row.number for row in batch.pack.rows}
            seeds.append([seed_of(run_seed(), numbers[place]) for place in sorted(numbers)])
        options = self.data.generation
        copies = options.answers if self.split == "predict" else 1
        drawn = self._draw([batch.pack for batch in batches], seeds, copies, options)
        for batch, by_place in zip(batches, drawn, strict=True):
            batch.answers = [first._replace(others=others) for first, *others in by_place]

    def _draw(
        self, packs: list[Pack], seeds: list[list[int]], copies: int, options: Generation
    ) -> list[list[list[Generated]]]:
        """By pack, place and copy."""
        used = [number for number, pack in enumerate(packs) if pack.rows or self.placement.shards_weights]
        request = self._request(options, [seeds[number] for number in used], copies)
        cache = self.data.feature_caches.get(self.split)
        drawn = self.network.sample([packs[number] for number in used], cache, request, self._keeps_features)
        by_pack = dict(zip(used, drawn, strict=True))
        return [by_pack.get(number, []) for number in range(len(packs))]

    def _request(self, options: Generation, seeds: list[list[int]], copies: int) -> Request:
        all_ranks = from_every_rank if self.placement.shards_weights else None
        return Request(self.data.encoder.vocabulary, options, seeds, copies, all_ranks, rated=not self._is_training)

    @property
    def _venue(self) -> Venue:
        def drawer(options: Generation, copies: int, goes_on: bool) -> TurnSampler:
            cache = self.data.feature_caches.get(self.split)
            request = self._request(options, [], copies)
            return TurnSampler(self.network, self._repacker, cache, self._keeps_features, request, goes_on)

        return Venue(self.data.encoder, self.data.max_length, drawer)

    def _moment(self, rollouts: Rollouts) -> Moment:
        data = self.data
        trainer = data.trainer
        step = trainer.global_step if self._is_training else self.tally.step
        total_steps = data.pace.total_steps if trainer.state.fn == "fit" else 0
        return Moment(
            step=step,
            step_in_epoch=data.pace.position()[1] if self._is_training else 0,
            total_steps=total_steps,  # type: ignore[arg-type]
            seed=run_seed(),
            rank=trainer.global_rank,
            state=self.state,
            where=data.dataset(self.split).where,
            from_every_rank=from_every_rank,
            venue=self._venue,
            weights=Weights(step, self.save_weights),
            shows=step + rollouts.updates >= total_steps or step % _STEPS_BETWEEN_SAMPLES < rollouts.updates,
        )

    def _play(self, rollouts: Rollouts, batches: list[Batch]) -> None:
        """An agent's predictions."""
        prompts = [sample for batch in batches for sample in batch.samples]
        seeds = [seed_of(run_seed(), prompt.number) for prompt in prompts]
        answers = iter(rollouts.answers(prompts, seeds, self.data.generation, self._venue))
        for batch in batches:
            batch.answers = [next(answers) for _ in batch.samples]

    def _judge(self, rollouts: Rollouts, batches: list[Batch]) -> None:
        prompts = [sample for batch in batches for sample in batch.samples]
        answers, figures = rollouts.judge(prompts, self._moment(rollouts), self.data.generation)
        start = 0
        for batch in batches:
            places = slice(start, start + len(batch.samples))
            start = places.stop
            batch.answers = answers[places]
            if rollouts.rewards.each:
                batch.rewards = {name: values[places] for name, values in figures.items()}
            else:
                answered = zip(batch.samples, batch.answers, strict=True)
                batch.samples = [prompt.extended(answer.ids, is_learned=True) for prompt, answer in answered]
            batch.pack = self._repacker.pack(batch.samples)  # with the features that the answers have left

    def _roll_out(self, rollouts: Rollouts, batches: list[Batch]) -> None:
        """The slots of a step are fixed. Those that its samples do not need get empty packs."""
        prompts = [sample for batch in batches for sample in batch.samples]
        now = self._moment(rollouts)
        rolled = rollouts.roll(prompts, now, self.data.generation.thinking)
        self.tally.figures |= {"loss": 0.0} | rolled.figures
        output = Output(self.data.trainer)
        if rolled.shown and output.writes:
            write_samples(output.folder, now.step, rolled.shown, self.data.dataset("train"))

        samples = [sample for of_prompt in rolled.samples for sample in of_prompt]
        trained = list(filter(self._needs_pass, samples))
        here = StepTotals.of(samples, list(self.network.heads))
        totals = StepTotals.joined(from_every_rank(replace(here, idle=len(samples) - len(trained))))
        placed = self._repacker.to_score(trained, self.data.pace.given_accumulation, len(batches))
        placed += [(self._repacker.pack([]), []) for _ in batches[len(placed) :]]
        for batch, (pack, places) in zip(batches, placed, strict=True):
            batch.pack = pack
            batch.samples = [trained[place] for place in places]
            batch.step = totals

    def _needs_pass(self, sample: Sample) -> bool:
        has_other_losses = bool(self.network.heads or self.settings.router_loss_weight)
        if has_other_losses and sample.variant == 0:
            return True
        return sample.label_count > 0 and self.settings.objective.learns_from(sample)
