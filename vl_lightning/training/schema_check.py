"""The reference answers that a model could never give under `json_schema`."""

from collections.abc import Iterable, Iterator, Sequence

from vl_lightning.data.dataset import Dataset
from vl_lightning.json_schema import Schema, allows_escapes, violation
from vl_lightning.model.constraint import Grammar
from vl_lightning.training.references import encoder_of, own_answer, spread_numbers
from vl_lightning.training.reward_check import Findings
from vl_lightning.training.row_scores import RowScore

_MOST_NAMED = 50
_SHOWN_CHARACTERS = 30


def check_schema(schema: Schema, dataset: Dataset) -> Findings:
    numbers = spread_numbers(dataset, len(dataset))
    broken = list(_broken(schema, dataset, ((number, own_answer(dataset, number).references) for number in numbers)))
    if not broken:
        return Findings()
    more = [f"  and {len(broken) - _MOST_NAMED:,} more"] if len(broken) > _MOST_NAMED else []
    headline = f"{len(broken):,} reference answer(s) break model.generation.json_schema. Correct them, or the schema."
    return Findings(faults=[headline, *(f"  {line}" for line in broken[:_MOST_NAMED]), *more])


def schema_notes(schema: Schema, dataset: Dataset, rows: Sequence[RowScore]) -> list[str]:
    """For a validation or test, in which such rows are bound to count as wrong."""
    references = [(row.number, row.exchange.references) for row in rows if row.answer and row.exchange]
    broken = list(_broken(schema, dataset, references))
    if not broken:
        return []
    return [f"{len(broken):,} reference answer(s) break model.generation.json_schema; `check` lists them. {broken[0]}"]


def _broken(schema: Schema, dataset: Dataset, rows: Iterable[tuple[int, Sequence[str]]]) -> Iterator[str]:
    grammar = None
    for number, references in rows:
        grammar = grammar or Grammar(schema, encoder_of(dataset).vocabulary)
        for text in dict.fromkeys(reference.strip() for reference in references):
            if cause := violation(schema, text) or _unwritable(grammar, text):
                yield f"{dataset.where(number)}: {cause}."


def _unwritable(grammar: Grammar, text: str) -> str | None:
    start = len(grammar.longest_start(text))
    if start == len(text):
        return None
    before = text[max(0, start - _SHOWN_CHARACTERS) : start]
    if "\\u" in text[max(0, start - 5) : start + 2] and not allows_escapes():
        return f"after {before!r} it has a \\u escape. Write the letter itself, or install llguidance 1.9.1 or later"
    return (
        f"after {before!r} it cannot go on with {text[start : start + _SHOWN_CHARACTERS]!r}. Generated JSON has its "
        "keys in the order of the schema's `properties`, obeys `format`, and has no \\/ and no run of blanks"
    )
