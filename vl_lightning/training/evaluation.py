"""Validation and test scores. Every rank gets every row's result, so scores do not depend on the strategy."""

import warnings
from collections import defaultdict
from math import fsum

from lightning.pytorch import Callback, LightningModule, Trainer

from vl_lightning.console import printable, say
from vl_lightning.data.dataset import Dataset
from vl_lightning.datamodule import VLDataModule
from vl_lightning.metrics.direction import is_of_one_part
from vl_lightning.pack import Batch, Problem
from vl_lightning.strategies.placement import from_every_rank
from vl_lightning.training.gallery import gallery_entries, scores_of
from vl_lightning.training.output import Output
from vl_lightning.training.prediction_file import write_lines
from vl_lightning.training.predictions import by_input_row, failed_lines, row_line
from vl_lightning.training.row_scores import RowScore, means
from vl_lightning.training.settings import Settings
from vl_lightning.training.skips import Skips
from vl_lightning.training.tally import Tally
from vl_lightning.training.trained import Trained

_EXAMPLES = 3


class Evaluator(Callback):
    def __init__(
        self, settings: Settings, data: VLDataModule, trained: Trained, tally: Tally, skips: Skips, output: Output
    ) -> None:
        self._scorer = settings.scorer
        self._scores_untuned = settings.score_untuned
        self._data = data
        self._trained = trained
        self._tally = tally
        self._skips = skips
        self._output = output

    def on_validation_epoch_start(self, trainer: Trainer, module: LightningModule) -> None:
        self._rows: list[RowScore] = []
        self._broken: dict[int, Problem] = {}

    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Batch, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self._tally.rows_in_batch = len(batch.pack.rows)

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
        while self._tally.packs:
            self._rows += self._tally.packs.pop().row_scores()
        self._broken |= batch.broken

    on_test_epoch_start = on_validation_epoch_start  # type: ignore[assignment]
    on_test_batch_end = on_validation_batch_end  # type: ignore[assignment]

    def on_test_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        self._finish(trainer, module, "test")

    def on_validation_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        if self._scores_untuned or not trainer.sanity_checking:
            self._finish(trainer, module, "val")

    def on_validation_end(self, trainer: Trainer, module: LightningModule) -> None:
        """By now Lightning has reduced what a subclass has logged."""
        tally = self._tally
        reduced = trainer.callback_metrics
        logged = {name: float(reduced[name]) for name in tally.logged if name in reduced}
        tally.logged = {}
        if logged and (self._scores_untuned or not trainer.sanity_checking):
            tally.scores |= logged
            if self._output.writes and (trainer.state.fn == "fit" or not self._output.history.has_training):
                self._output.history.log(tally.step, logged, to_loggers=False)

    on_test_end = on_validation_end  # type: ignore[assignment]

    def _finish(self, trainer: Trainer, module: LightningModule, split: str) -> None:
        is_fit = trainer.state.fn == "fit"
        ranks = from_every_rank((self._rows, self._broken))
        self._rows = []
        broken = {number: problem for _, of_rank in ranks for number, problem in of_rank.items()}
        self._skips.add(split, broken)
        rows = sorted((row for of_rank, _ in ranks for row in of_rank), key=lambda row: row.number)
        dataset = self._data.dataset(split)
        scores = self._tally.scores = {
            f"{split}/{prefix}{name}": value
            for prefix, members in _subsets(rows, dataset).items()
            for name, value in self._scores(members).items()
        }
        with warnings.catch_warnings():  # `validate` and `test` return only what was sent to a logger
            warnings.filterwarnings("ignore", ".*have no logger configured")
            for name, value in scores.items():
                LightningModule.log(module, name, value, logger=not is_fit, batch_size=1)
        if not self._output.writes:
            return
        self._write_rows(split, rows, broken, is_fit)
        step = self._tally.step
        if is_fit:
            self._output.history.log(step, scores, to_loggers=True)
            label = "untuned" if trainer.sanity_checking else f"step {step}"
            shown = (f"{name} {value:.4f}" for name, value in scores.items() if not is_of_one_part(name))
            say(printable(f"{label}: " + "  ".join(shown)))
        else:
            self._record(split, len(rows))
        if cut := scores.get(f"{split}/truncated"):
            limit = self._data.generation.longest
            say(f"  {cut:,.0f} of {len(rows):,} answers were cut off at model.generation.max_new_tokens ({limit}).")
        if not is_fit or trainer.sanity_checking or step >= self._data.pace.total_steps:
            _show_examples(rows[:_EXAMPLES])

    def _write_rows(self, split: str, rows: list[RowScore], broken: dict[int, Problem], is_fit: bool) -> None:
        folder = self._output.folder
        dataset = self._data.dataset(split)
        heads = self._trained.network.heads
        if entries := gallery_entries(rows, dataset, self._scorer, heads):
            weights = None if is_fit else self._trained.origin.name
            gallery = {"step": self._tally.step, "total": len(rows), "weights": weights, "rows": entries}
            folder.record.write_json(folder.test_gallery if split == "test" else folder.gallery, gallery)
        if split == "val" and not any(row.answer or row.head_predictions for row in rows):
            return
        lines = failed_lines(dataset, dataset.problems | by_input_row(dataset, broken))
        for row in rows:
            scores = scores_of(row, self._scorer, heads) | means([row])
            lines.append(row_line(row, row.answer, row.head_predictions, dataset) | {"scores": scores})
        path = self._output.predictions("test") if split == "test" else folder.val_predictions
        write_lines(path, sorted(lines, key=lambda line: line["row"]))
        if split == "test":
            say(f"Wrote each row's prediction and scores to {path}.")

    def _record(self, split: str, rows: int) -> None:
        """A training run's curves take nothing but a test of its own weights."""
        output = self._output
        weights = self._trained.origin
        output.record_evaluation(split, weights, self._data, rows, {"scores": self._tally.scores})
        if not output.history.has_training or split == "test" and output.has_trained(weights):
            output.history.replace(self._tally.step, f"{split}/", self._tally.scores)

    def _scores(self, rows: list[RowScore]) -> dict[str, float]:
        scores = means(rows)
        if answers := [row.scored_answer for row in rows if row.scored_answer]:
            scores |= self._scorer.compute(answers)
            scores["truncated"] = float(sum(row.answer.truncated for row in rows if row.answer))
        of_heads = defaultdict(list)
        for row in rows:
            for name, value in self._trained.network.heads.scores(row.head_predictions, row.targets).items():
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
