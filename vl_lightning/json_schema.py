"""A JSON schema as the user gives it, and as a grammar. One that cannot be enforced in full is refused."""

import json
import os
from collections.abc import Iterator, Mapping
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from vl_lightning.errors import UserError, did_you_mean, require
from vl_lightning.files import read_json

Schema = dict[str, Any]

_KEY = "model.generation.json_schema"
_BLANKS = {"whitespace_pattern": r" |\r?\n[ \t]{0,40}"}  # with any amount, a weak model may write blanks to the end
_ESCAPES = {"json_allow_general_unicode_escapes": True}  # json.dumps writes them, so models are trained on them
_NOTES = {"discriminator", "example", "externalDocs", "xml", "id", "propertyOrdering"}
"""Keys of OpenAPI and its kin that constrain nothing."""


def as_schema(given: object) -> Schema:
    """From a dict, a pydantic class, JSON text or the path of a JSON file."""
    if hasattr(given, "model_json_schema"):
        given = given.model_json_schema()
    elif isinstance(given, str | os.PathLike) and not str(given).lstrip().startswith("{"):
        given = read_json(Path(given).expanduser())
    require(
        isinstance(given, Mapping | str),
        f"{_KEY} is {given!r}. Give a JSON schema as a dict, a .json file or a pydantic class.",
    )
    try:
        text = given if isinstance(given, str) else json.dumps(given, allow_nan=False)
        schema = json.loads(text)
    except (TypeError, ValueError, RecursionError) as error:
        raise UserError(f"{_KEY} is not JSON: {error}.") from error
    _require_enforceable(text)
    return schema


def lark_rule(schema: Schema) -> str:
    """The schema as the right side of a rule in llguidance's grammars."""
    options = _BLANKS | _ESCAPES if allows_escapes() else _BLANKS
    return "%json " + json.dumps(schema | {"x-guidance": options})


@cache
def allows_escapes() -> bool:
    """With llguidance 1.7, which vLLM holds an environment to, a letter such as é must be written as itself."""
    import llguidance

    return not llguidance.LLMatcher.validate_grammar("start: %json " + json.dumps({"x-guidance": _ESCAPES}))


def violation(schema: Schema, text: str) -> str | None:
    """What keeps a text from being JSON that fits the schema."""
    import jsonschema

    try:
        value = json.loads(text, parse_constant=int)  # which refuses NaN and Infinity
    except (ValueError, RecursionError) as error:
        is_fenced = text.startswith("```")
        return "it is in a code fence, and not bare JSON" if is_fenced else f"it is not JSON ({error})"
    worst = jsonschema.exceptions.best_match(_validator_class(schema)(schema).iter_errors(value))
    return None if worst is None else f"at {worst.json_path}, {worst.message[:200]}"


def _validator_class(schema: Schema) -> Any:
    import jsonschema

    return jsonschema.validators.validator_for(schema, default=jsonschema.Draft202012Validator)


@lru_cache(maxsize=32)
def _require_enforceable(text: str) -> None:
    import jsonschema  # These two load slowly, and most runs have no schema.
    import llguidance

    schema = json.loads(text)
    try:
        _validator_class(schema).check_schema(schema)
    except jsonschema.SchemaError as error:
        raise UserError(f"{_KEY} is no valid JSON schema: at {error.json_path}, {error.message[:200]}.") from error
    known = _keywords()
    for key in (key for part in _subschemas(schema) for key in part):
        require(
            key in known or key in _NOTES or key.startswith("x-") and key != "x-guidance",
            f"{_KEY} has {key!r}, which is no keyword of JSON Schema, and so would constrain nothing."
            f"{did_you_mean(key, known)} Fields go under `properties`, and a note of your own begins with x-.",
        )
    if fault := llguidance.LLMatcher.validate_grammar(f"start: {lark_rule(schema)}"):
        cause = fault.split("\n   ")[0].split("failed to compile JSON schema:")[-1].split("Enable '")[0].strip(" .")
        raise UserError(f"{_KEY} cannot be enforced: {cause}. Leave that out, and check it in your own code.")


def _keywords() -> set[str]:
    from jsonschema_specifications import REGISTRY

    return {key for uri in REGISTRY if "draft-03" not in uri for key in REGISTRY.contents(uri).get("properties", ())}


def _subschemas(schema: Schema) -> Iterator[Schema]:
    from referencing.jsonschema import DRAFT202012, specification_with

    specification = specification_with(schema.get("$schema", ""), default=DRAFT202012)
    waiting = [schema]
    while waiting:
        part = waiting.pop()
        if isinstance(part, dict):
            yield part
            waiting += specification.subresources_of(part)
