"""Validation and test scores. Every rank gets every row's result, so scores do not depend on the strategy."""

import warnings

from lightning.pytorch import Callback, LightningModule, Trainer

from vl_lightning.console import printable, say
from vl_lightning.data.dataset import Dataset
from vl_lightning.datamodule import VLDataModule
from vl_lightning.metrics import final_answer
from vl_lightning.metrics.direction import counts_in_episodes, is_of_one_part
from vl_lightning.pack import Batch, Problem
from vl_lightning.strategies.placement import from_every_rank
from vl_lightning.training.calibrating import Calibrator, has_predictions
from vl_lightning.training.gallery import gallery_entries
from vl_lightning.training.output import Output
from vl_lightning.training.prediction_file import Line, write_lines
from vl_lightning.training.predictions import by_input_row, failed_lines, row_line
from vl_lightning.training.row_scores import RowScore
from vl_lightning.training.schema_check import schema_notes
from vl_lightning.training.settings import Settings
from vl_lightning.training.skips import Skips
from vl_lightning.training.split_scores import SplitScores, marked, media_groups, ranked, scored_line, split_scores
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
        self._calibrator = Calibrator(data, trained, output, settings.scorer.judges)
        self._has_checked_schema = False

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
        dataset = self._data.dataset(split)
        rows = marked(self._rows, self._scorer, self._trained.network.heads.scores, dataset)
        ranks = from_every_rank((rows, self._broken))
        self._rows = []
        broken = {number: problem for _, of_rank in ranks for number, problem in of_rank.items()}
        self._skips.add(split, broken)
        rows = sorted((row for of_rank, _ in ranks for row in of_rank), key=lambda row: row.number)
        rows = ranked(rows)
        found = self._tally.evaluation = split_scores(split, rows, self._scorer, dataset)
        scores = self._tally.scores = dict(found.values)
        with warnings.catch_warnings():  # `validate` and `test` return only what was sent to a logger
            warnings.filterwarnings("ignore", ".*have no logger configured")
            for name, value in scores.items():
                LightningModule.log(module, name, value, logger=not is_fit, batch_size=1)
        has_lines = split == "test" or has_predictions(rows) or any(row.ranking for row in rows)
        lines = _lines(rows, dataset) if has_lines else []
        notes = self._calibrator.rate(rows, lines, split, is_fit, self._tally.step)
        if not self._output.writes:
            return
        self._write_rows(split, rows, lines, broken, is_fit)
        step = self._tally.step
        if is_fit:
            self._output.history.log(step, scores | found.beside(), to_loggers=True)
            label = "untuned" if trainer.sanity_checking else f"step {step}"
            names = [
                name for name in scores if not is_of_one_part(name) and (scores[name] or not counts_in_episodes(name))
            ]
            shown = (f"{name} {scores[name]:.4f} {found.described(name)}".rstrip() for name in names)
            say(printable(f"{label}: " + "  ".join(shown)))
        else:
            self._record(split, len(rows), found)
            for logger in trainer.loggers:
                logger.log_metrics(found.beside(), step)
        if (schema := self._data.generation.schema) is not None and not self._has_checked_schema:
            notes += schema_notes(schema, dataset, rows)
            self._has_checked_schema = True
        for note in [*found.warnings, *notes]:
            say(printable(note))
        if cut := scores.get(f"{split}/truncated"):
            limit = self._data.generation.longest
            say(f"  {cut:,.0f} of {len(rows):,} answers were cut off at model.generation.max_new_tokens ({limit}).")
        if not is_fit or trainer.sanity_checking or step >= self._data.pace.total_steps:
            _show_examples(rows[:_EXAMPLES])

    def _write_rows(
        self, split: str, rows: list[RowScore], lines: list[Line], broken: dict[int, Problem], is_fit: bool
    ) -> None:
        folder = self._output.folder
        dataset = self._data.dataset(split)
        heads = self._trained.network.heads
        if entries := gallery_entries(rows, dataset, self._scorer, heads):
            weights = None if is_fit else self._trained.origin.name
            gallery = {"step": self._tally.step, "total": len(rows), "weights": weights, "rows": entries}
            folder.record.write_json(folder.test_gallery if split == "test" else folder.gallery, gallery)
        if split == "val" and not lines:
            return
        lines = [*lines, *failed_lines(dataset, dataset.problems | by_input_row(dataset, broken))]
        path = self._output.predictions("test") if split == "test" else folder.val_predictions
        write_lines(path, sorted(lines, key=lambda line: line["row"]))
        if split == "test":
            say(f"Wrote each row's prediction and scores to {path}.")

    def _record(self, split: str, rows: int, found: SplitScores) -> None:
        """A training run's curves take nothing but a test of its own weights."""
        output = self._output
        weights = self._trained.origin
        results = {"scores": found.values, "intervals": found.intervals, "unread": found.unread}
        output.record_evaluation(split, weights, self._data, rows, results)
        if not output.history.has_training or split == "test" and output.has_trained(weights):
            output.history.replace(self._tally.step, (f"{split}/", f"{split}_"), found.values | found.beside())


def _lines(rows: list[RowScore], dataset: Dataset) -> list[Line]:
    groups = media_groups(dataset)
    return [row_line(row, row.answer, row.head_predictions, dataset) | scored_line(row, groups) for row in rows]


def _show_examples(rows: list[RowScore]) -> None:
    for row in rows:
        if row.exchange and (answer := row.scored_answer):
            expected = "".join(answer.references[:1])
            given = final_answer(answer.prediction).text
            say(printable(f"  {row.exchange.question[:60]!r} -> {given[:60]!r} (expected {expected[:60]!r})"))
