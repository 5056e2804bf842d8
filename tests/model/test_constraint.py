"""Answers that fit a schema."""

import json
from typing import Literal

import jsonschema
import numpy as np
import pydantic
import pytest
import torch
from transformers import AutoTokenizer

from vl_lightning import UserError, load
from vl_lightning.data.vocabulary import Vocabulary
from vl_lightning.json_schema import allows_escapes
from vl_lightning.model import sampling
from vl_lightning.model.choosing import Chooser
from vl_lightning.model.constraint import Grammar
from vl_lightning.model.decoding import Draft
from vl_lightning.options import Generation
from vl_lightning.tuning.spec import ModelSpec

slow = pytest.mark.slow


class Item(pydantic.BaseModel, extra="forbid"):
    name: str = pydantic.Field(max_length=4)
    count: int = pydantic.Field(ge=1, le=20)


class Order(pydantic.BaseModel, extra="forbid"):
    kind: Literal["café", "bar"]
    items: list[Item] = pydantic.Field(min_length=1, max_length=2)
    paid: bool | None


NAMED = {"type": "object", "properties": {"a": {"type": "string"}}, "required": ["a"], "additionalProperties": False}


def vocabulary_of(folder, new_tokens=()):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(list(new_tokens))
    return Vocabulary(tokenizer, ModelSpec(str(folder)).frontend.markers)


def written(vocabulary, wish, opening="", certainty=20.0, schema=NAMED):
    """What comes of a model that wants to write `wish`, and else the end, or the lowest id."""
    wanted = [*vocabulary.tokenizer.encode(wish, add_special_tokens=False), vocabulary.ends[0]]
    chooser = Chooser(Generation(json_schema=schema), vocabulary)
    draft = Draft(0, 0, np.zeros(0), [], opening=opening)
    for token in wanted:
        logits = torch.zeros(1, len(vocabulary.tokenizer) + 5)
        logits[0, token] = certainty
        chooser.prepare([draft], 1, torch.device("cpu"))
        draft.ids += chooser(logits, 0)[0].tolist()
        if draft.ids[-1] != token:
            return None
    return vocabulary.answer(draft.ids, [], [], opening).text


@pytest.mark.parametrize("family", ["qwen3_vl", *(pytest.param(name, marks=slow) for name in ("idefics3", "qwen4"))])
def test_a_random_model_writes_only_what_fits(family, models):
    torch.manual_seed(0)
    assistant = load(models(family))
    rows = [{"question": "Order?" * count} for count in (1, 2, 3)]
    lines = assistant.predict(rows, json_schema=Order, temperature=1.0, answers=3, max_new_tokens=300)
    answers = [answer for line in lines for answer in (line, *line["other_predictions"])]
    assert len({answer["prediction"] for answer in answers}) == 9
    for answer in answers:
        assert "truncated" not in answer
        Order.model_validate_json(answer["prediction"], strict=True)


@slow
def test_a_cut_off_answer_is_marked(models):
    answer = load(models()).ask("Order?", json_schema=Order, max_new_tokens=5)
    assert answer.truncated and answer.lstrip().startswith("{")


@slow
def test_a_sample_that_gives_up_its_pages_begins_its_json_again(models, monkeypatch):
    assistant = load(models())
    rows = [{"question": f"Order {number}?"} for number in range(4)]
    schema = {"type": "array", "items": {"enum": ["abcdefgh", "ijklmnop"]}, "minItems": 7, "maxItems": 7}
    expected = [line["prediction"] for line in assistant.predict(rows, json_schema=schema, max_new_tokens=400)]
    lengths = {}
    prepare = Chooser.prepare

    def watched(chooser, drafts, *others):
        for draft in filter(None, drafts):
            lengths.setdefault(draft, []).append(len(draft.ids))
        prepare(chooser, drafts, *others)

    monkeypatch.setattr(Chooser, "prepare", watched)
    monkeypatch.setattr(sampling, "_limits", lambda *_: (4, 8))
    monkeypatch.setattr(sampling, "_TOKENS_BETWEEN_LOOKS", {})  # as on a GPU
    answers = [line["prediction"] for line in assistant.predict(rows, json_schema=schema, max_new_tokens=400)]
    assert any(seen != sorted(seen) for seen in lengths.values())
    assert answers == expected
    for answer in answers:
        jsonschema.validate(json.loads(answer), schema)


@pytest.mark.parametrize("family", ["qwen3_5", "idefics3"])  # with and without tokens for <think>
def test_the_schema_holds_after_any_reasoning(family, models):
    vocabulary = vocabulary_of(models(family))
    assert ("</think>" in vocabulary.tokenizer.get_added_vocab()) == (family == "qwen3_5")
    rest = 'It is {"b"} or < 2.\n</think>\n\n{"a": "x"}'
    assert written(vocabulary, rest, opening="<think>\n") == f"<think>\n{rest}"
    assert written(vocabulary, f"<think>{rest}") == f"<think>{rest}"
    assert written(vocabulary, f"<think>{rest}", certainty=1.0) is None
    assert written(vocabulary, '{"a": "<b>"}', certainty=1.0) == '{"a": "<b>"}'
    for wish in (rest, '<think>So.</think>{"b": "x"}', "<think>So.", '<think>So.</think>{"a": "x"} and'):
        assert written(vocabulary, wish) is None


def test_what_a_tuned_model_writes_is_let_through_and_no_control_token(models):
    vocabulary = vocabulary_of(models("qwen3_5"), ["<cat>"])
    value = {"a": "é/<cat>\n😀"}
    texts = [json.dumps(value, ensure_ascii=False, indent=indent) for indent in (None, 4)]
    assert (written(vocabulary, json.dumps(value)) is not None) == allows_escapes()
    for text in [*texts, '{"a":""}']:
        assert written(vocabulary, text) == text
    assert written(vocabulary, '"<cat>"', schema={"enum": ["<cat>"]}) == '"<cat>"'
    for wish in ('{"a": "<|image_pad|>"}', '{"a": "</think>"}', '{"a": "x"'):
        assert written(vocabulary, wish) is None
    if allows_escapes():  # llguidance 1.7 lets the pattern of blanks repeat
        assert written(vocabulary, "{" + " " * 99 + '"a": "x"}') is None
    assert Grammar(NAMED, vocabulary).longest_start('{"a": 1}') == '{"a": '


def test_a_schema_is_a_dict_a_class_a_text_or_a_file(tmp_path):
    schema = Order.model_json_schema()
    (tmp_path / "order.json").write_text(json.dumps(schema), encoding="utf-8-sig")
    for given in (schema, Order, json.dumps(schema), tmp_path / "order.json", str(tmp_path / "order.json")):
        assert Generation(json_schema=given).stored()["json_schema"] == schema
    assert "json_schema" not in Generation().stored()


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"type": "array", "uniqueItems": True}, r'cannot be enforced: Unimplemented keys: \["uniqueItems"\]\. Leave'),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, r"enforced: oneOf constraints are not supported\. L"),
        ({"type": "string", "format": "iban"}, "Unknown format: iban"),
        ({"$ref": "other.json"}, "cannot be enforced"),
        ({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}, "'x-guidance', which is no keyword"),
        ({"properties": {"a": {"type": "string", "maxlength": 3}}}, "Did you mean 'maxLength'"),
        ({"total": "number"}, "Fields go under `properties`"),
        ({"properties": {"a": {"type": "str"}}}, r"no valid JSON schema: at \$.properties.a.type"),
        ({"enum": {1, 2}}, "is not JSON"),
        ("{'type': 'object'}", "is not JSON"),
        ("gone.json", "Cannot read gone.json"),
        (int, "a pydantic class"),
    ],
)
def test_a_schema_that_would_not_hold_in_full_is_refused(schema, message):
    with pytest.raises(UserError, match=message):
        Generation(json_schema=schema)


def test_a_stop_text_cannot_cut_the_json():
    with pytest.raises(UserError, match="stop"):
        Generation(json_schema=NAMED, stop=["}"])
