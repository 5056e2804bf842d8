"""The files with which sentence-transformers gives our vectors. Without them it takes the mean of all tokens."""

import json
from pathlib import Path

from vl_lightning.data.layouts.items import INSTRUCTION, as_instruction
from vl_lightning.data.layouts.templates import field_names
from vl_lightning.files import write_json
from vl_lightning.tuning.adapter import Description
from vl_lightning.tuning.spec import ModelSpec

_MODULES = "modules.json"
_POOLING = "1_Pooling/config.json"
_TRANSFORMER = "sentence_bert_config.json"
_PROMPTS = "config_sentence_transformers.json"
FILES = (_MODULES, _POOLING, _TRANSFORMER, _PROMPTS)

# sentence-transformers shows an item's parts in the order of its keys. Ours is videos, images, text.
_MEDIA_FIRST = """\
{%- set ordered = namespace(messages=[]) -%}
{%- for message in messages -%}
  {%- set parts = message.content -%}
  {%- if parts is not string and parts | selectattr('type', 'eq', 'text') | list | length < 2 -%}
    {%- set parts = parts | selectattr('type', 'eq', 'video') | list + parts | selectattr('type', 'eq', 'image') | list
      + parts | selectattr('type', 'eq', 'text') | list -%}
  {%- endif -%}
  {%- set ordered.messages = ordered.messages + [dict(message, content=parts)] -%}
{%- endfor -%}
{%- set messages = ordered.messages -%}
"""


def write_sentence_transformers(spec: ModelSpec, description: Description, folder: Path) -> list[str]:
    """Into the folder of a whole model. Returns notes for the user."""
    if not description.settings.get("embeds"):
        for name in FILES:  # a merge brings along those of its base
            (folder / name).unlink(missing_ok=True)
        return []
    kinds = {"": "Transformer", "1_Pooling": "Pooling", "2_Normalize": "Normalize"}
    modules = [
        {"idx": number, "name": str(number), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for number, (path, kind) in enumerate(kinds.items())
    ]
    (folder / _MODULES).write_text(json.dumps(modules, indent=2) + "\n")
    (folder / _POOLING).parent.mkdir(exist_ok=True)
    width = spec.config.text_config.hidden_size
    write_json(folder / _POOLING, {"embedding_dimension": width, "pooling_mode": "lasttoken"})
    write_json(folder / _TRANSFORMER, _transformer_config(spec))
    prompts, notes = _prompts(description)
    settings = {"model_type": "SentenceTransformer", "similarity_fn_name": "cosine"}
    write_json(folder / _PROMPTS, settings | {"prompts": prompts, "default_prompt_name": "document"})
    return ["sentence-transformers loads it. Embed queries with encode_query, and documents with encode.", *notes]


def _transformer_config(spec: ModelSpec) -> dict[str, object]:
    """The template writes the end token, since a tokenizer adds none to a text that opens with its own first token."""
    processor = spec.processor([])
    template = (processor.chat_template or processor.tokenizer.chat_template).removesuffix("\n")
    end = json.dumps(spec.frontend.markers.ends[-1])
    chat = {"add_generation_prompt": True, "chat_template": f"{_MEDIA_FIRST}{template}{{{{ {end} }}}}"}
    processing = {"chat_template": chat}
    opening = processor.apply_chat_template([{"role": "user", "content": [{"type": "text", "text": "x"}]}])
    first_token = processor.tokenizer.bos_token
    if not (first_token and opening.startswith(first_token)):  # or transformers says so itself, and refuses it twice
        processing["text"] = {"add_special_tokens": False}
    method = {"method": "forward", "method_output_name": "last_hidden_state"}
    kinds = ["text", "image", *(["video"] if hasattr(processor, "video_processor") else [])]
    return {
        "transformer_task": "feature-extraction",
        "modality_config": dict.fromkeys(kinds, method) | {"message": method | {"format": "structured"}},
        "module_output_name": "token_embeddings",
        "processing_kwargs": processing,
        "unpad_inputs": False,
    }


def _prompts(description: Description) -> tuple[dict[str, str], list[str]]:
    sources = list(description.templates.values())
    systems = [source.get("system") for source in sources]
    instructions = list(dict.fromkeys(as_instruction(text) for text in systems if not field_names(text)))
    first, *others = instructions or [INSTRUCTION]
    prompts = {"query": first, "document": INSTRUCTION}
    prompts |= {f"query-{number}": text for number, text in enumerate(others, 2)}
    notes = []
    if others:
        notes.append(
            f"Its sources have different instructions, which are the prompts query to query-{len(others) + 1}."
        )
    if any(map(field_names, systems)):
        notes.append("Its queries' instruction is filled from each row. Give it to encode_query as `prompt`.")
    if wording := next(filter(None, (source.get("prompt") for source in sources)), None):
        notes.append(f"Its queries were written as {wording!r}. sentence-transformers leaves that to you.")
    return prompts, notes
