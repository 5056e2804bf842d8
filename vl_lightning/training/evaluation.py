"""Validation and test scores. Every rank gets every row's result, so scores do not depend on the strategy."""

import warnings
from collections import defaultdict
from math import fsum

from lightning.pytorch import LightningModule, Trainer

from vl_lightning.console import printable, say
from vl_lightning.data.dataset import Dataset
from vl_lightning.metrics.direction import is_of_one_part
from vl_lightning.pack import Batch, Problem
from vl_lightning.strategies.placement import from_every_rank
from vl_lightning.training.gallery import write_gallery
from vl_lightning.training.predictions import write_scored_predictions
from vl_lightning.training.row_scores import RowScore, means
from vl_lightning.training.run import RunCallback

_EXAMPLES = 3


class Evaluator(RunCallback):
    def on_validation_epoch_start(self, trainer: Trainer, module: LightningModule) -> None:
        self._rows: list[RowScore] = []
        self._broken: dict[int, Problem] = {}

    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Batch, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self.run.rows_in_batch = len(batch.pack.rows)

    on_test_batch_start = on_validation_batch_start

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        module: LightningModule,
        outputs: object,
        batch: Batch,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        while self.run.packs:
            self._rows += self.run.packs.pop().row_scores()
        self._broken |= batch.broken

    on_test_epoch_start, on_test_batch_end = on_validation_epoch_start, on_validation_batch_end  # type: ignore[assignment]

    def on_test_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        self._finish(trainer, module, "test")

    def on_validation_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        if self.run.settings.score_untuned or not trainer.sanity_checking:
            self._finish(trainer, module, "val")

    def on_validation_end(self, trainer: Trainer, module: LightningModule) -> None:
        """By now Lightning has reduced what a subclass has logged."""
        run, logged = self.run, trainer.callback_metrics
        own = {name: float(logged[name]) for name in run.logged if name in logged}
        run.logged = {}
        if own and (run.settings.score_untuned or not trainer.sanity_checking):
            run.scores |= own
            if run.writes and (run.stage == "fit" or not run.history.has_training):
                run.history.log(run.step, own, to_loggers=False)

    on_test_end = on_validation_end  # type: ignore[assignment]

    def _finish(self, trainer: Trainer, module: LightningModule, split: str) -> None:
        run, fitting = self.run, self.run.stage == "fit"
        ranks = from_every_rank((self._rows, self._broken))
        broken = {number: problem for _, own in ranks for number, problem in own.items()}
        run.skips.add(split, broken)
        rows = sorted((row for own, _ in ranks for row in own), key=lambda row: row.number)
        dataset, self._rows = run.data.dataset(split), []
        run.scores = {
            f"{split}/{prefix}{name}": value
            for prefix, members in _subsets(rows, dataset).items()
            for name, value in self._scores(members).items()
        }
        with warnings.catch_warnings():  # `validate` and `test` return only what was sent to a logger
            warnings.filterwarnings("ignore", ".*have no logger configured")
            for name, value in run.scores.items():
                LightningModule.log(module, name, value, logger=not fitting, batch_size=1)
        if fitting and not trainer.sanity_checking:
            run.schedule.observe(run.scores)
            run.set_rates()
        if not run.writes:
            return
        write_gallery(run, rows, dataset)
        if split == "val" and any(row.answer or row.head_predictions for row in rows):
            write_scored_predictions(run, split, rows, broken, run.folder.val_predictions)
        if not fitting:
            self._record(split, rows, broken)
        else:
            run.history.log(run.step, run.scores, to_loggers=True)
            label = "untuned" if trainer.sanity_checking else f"step {run.step}"
            shown = (f"{name} {value:.4f}" for name, value in run.scores.items() if not is_of_one_part(name))
            say(printable(f"{label}: " + "  ".join(shown)))
        if cut := run.scores.get(f"{split}/truncated"):
            limit = run.settings.generation.max_new_tokens
            say(f"  {cut:,.0f} of {len(rows):,} answers were cut off at model.generation.max_new_tokens ({limit}).")
        if not fitting or trainer.sanity_checking or run.step >= run.data.pace.total_steps:
            _show_examples(rows[:_EXAMPLES])

    def _record(self, split: str, rows: list[RowScore], broken: dict[int, Problem]) -> None:
        """A training run's own curves take nothing but a test of its own weights."""
        run, source = self.run, self.run.origin.folder
        run.record_evaluation(split, len(rows))
        is_own = source is not None and source.resolve().is_relative_to(run.folder.path.resolve())
        if not run.history.has_training or is_own and split == "test":
            run.history.replace(run.step, f"{split}/", run.scores)
        if split == "test":
            write_scored_predictions(run, split, rows, broken, run.predictions_path)
            say(f"Wrote each row's prediction and scores to {run.predictions_path}.")

    def _scores(self, rows: list[RowScore]) -> dict[str, float]:
        scores = means(rows)
        if answers := [row.scored_answer for row in rows if row.scored_answer]:
            scores |= self.run.settings.scorer.compute(answers)
            scores["truncated"] = float(sum(row.answer.truncated for row in rows if row.answer))
        of_heads = defaultdict(list)
        for row in rows:
            for name, value in self.run.network.heads.scores(row.head_predictions, row.targets).items():
                of_heads[name].append(value)
        return scores | {name: fsum(values) / len(values) for name, values in of_heads.items()}


def _subsets(rows: list[RowScore], dataset: Dataset) -> dict[str, list[RowScore]]:
    """By the prefix of their scores: all rows, each of several sources, and each value of a source's `score_by`."""
    subsets: dict[str, list[RowScore]] = defaultdict(list, {"": rows})
    for row in rows:
        source = f"{dataset.source_name(row.number)}/" if len(dataset.source_names) > 1 else ""
        if source:
            subsets[source].append(row)
        if row.exchange and row.exchange.group:
            subsets[f"{source}{row.exchange.group}/"].append(row)
    return subsets


def _show_examples(rows: list[RowScore]) -> None:
    for row in rows:
        if row.exchange and (answer := row.scored_answer):
            expected = "".join(answer.references[:1])
            say(
                printable(
                    f"  {row.exchange.question[:60]!r} -> {answer.prediction[:60]!r} (expected {expected[:60]!r})"
                )
            )
