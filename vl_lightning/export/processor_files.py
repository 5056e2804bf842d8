"""The files of a result that decide how it is asked: its processor, chat template and generation settings."""

from pathlib import Path

from transformers import AutoProcessor, ProcessorMixin

from vl_lightning.data.preprocessing import Preprocessing
from vl_lightning.errors import UserError
from vl_lightning.export.asking import Asking
from vl_lightning.export.merge import TOKENIZER_CONFIG, extended_tokenizer
from vl_lightning.files import write_json
from vl_lightning.options import as_options
from vl_lightning.tuning.adapter import Description
from vl_lightning.tuning.spec import ModelSpec
from vl_lightning.tuning.template_defaults import without_defaults

CHAT_TEMPLATE = "chat_template.jinja"
_OLDER_TEMPLATE = "chat_template.json"
"""It would win over the other."""
_OLDER_PARTS = {"preprocessor_config.json": "image_processor", "video_preprocessor_config.json": "video_processor"}


def asking_of(spec: ModelSpec, description: Description) -> Asking | None:
    """None if the model has no processor, as is enough for synthetic and preset rows."""
    try:
        processor = spec.processor(list(description.new_tokens))
    except UserError:
        if description.preprocessing.get("processor_path") or (spec.folder / TOKENIZER_CONFIG).is_file():
            raise
        return None
    if spec.adapter and not description.new_tokens and (tokenizer := extended_tokenizer(spec)) is not None:
        processor.tokenizer = tokenizer
    settings = as_options(Preprocessing, description.preprocessing, f"{spec.weights_folder}: preprocessing")
    spec.frontend.configure(processor, settings)
    return Asking(spec, description, processor)


def write_processor_files(asking: Asking, folder: Path) -> None:
    """A whole model's folder has its base's files already. Only those that must differ are written again."""
    processor = asking.processor
    present = _processor_in(folder)
    written_template = processor.chat_template
    if present is None or _text_side(present) != _text_side(processor):
        (folder / _OLDER_TEMPLATE).unlink(missing_ok=True)
        processor.save_pretrained(folder)
        _write_older_parts(processor, folder)
    else:
        written_template = present.chat_template
        if present.to_dict() != processor.to_dict():
            processor.to_json_file(folder / "processor_config.json")
            _write_older_parts(processor, folder)
    if asking.chat_template and asking.chat_template != written_template:
        (folder / _OLDER_TEMPLATE).unlink(missing_ok=True)
        (folder / CHAT_TEMPLATE).write_text(asking.chat_template, encoding="utf-8")
    # GenerationConfig refuses to save a temperature of 0 that it has not loaded.
    write_json(folder / "generation_config.json", asking.generation_config())


def _write_older_parts(processor: ProcessorMixin, folder: Path) -> None:
    for name, part in _OLDER_PARTS.items():
        if (folder / name).is_file() and hasattr(processor, part):
            getattr(processor, part).to_json_file(folder / name)


def _processor_in(folder: Path) -> ProcessorMixin | None:
    if not (folder / TOKENIZER_CONFIG).is_file():
        return None
    try:
        return AutoProcessor.from_pretrained(folder, trust_remote_code=False)
    except (OSError, ValueError):
        return None


def _text_side(processor: ProcessorMixin) -> tuple[dict[str, int], str]:
    return getattr(processor, "tokenizer", processor).get_vocab(), without_defaults(processor.chat_template)
