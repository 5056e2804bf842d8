"""Datasets on the Hugging Face Hub. `datasets` downloads them as Arrow files, and runs no code of theirs."""

import re
from pathlib import Path

from huggingface_hub import constants

from vl_lightning.data.containers.splits import choose_split
from vl_lightning.data.containers.table import Table
from vl_lightning.errors import UserError, require, require_extra
from vl_lightning.files import digest
from vl_lightning.hub import explain, is_busy, patiently
from vl_lightning.options import Source


def open_hub(source: Source, split: str, cache: Path) -> list[Table]:
    require_extra("datasets", f"{source.path} is no file or folder here. To be loaded as a Hub dataset, it")
    import datasets

    from vl_lightning.data.containers.arrow import ArrowTable, write_arrow

    pinned = {"revision": source.revision} if source.revision else {}
    try:
        dataset = patiently(
            lambda: datasets.load_dataset(source.path, source.subset, split=source.split, **pinned), is_busy
        )
    except Exception as error:  # The Hub, the network and each file format have error types of their own.
        reason = explain(error, source.path, source.revision)
        raise UserError(
            f"{source.path} is no file or folder here, and cannot be loaded as a Hub dataset. {reason}"
        ) from error
    if source.split is None:
        split = choose_split(split, list(dataset), source.path)
        dataset = dataset[split]
    name = f"{source.path}[{split}]"
    files = [Path(entry["filename"]) for entry in dataset.cache_files]
    if source.revision and files:
        _require_revision(source.path, source.revision, files[0].parent.name)
    tables: list[Table] = [
        ArrowTable(file, name if len(files) == 1 else f"{name} shard {number}", None, cache)
        for number, file in enumerate(files, 1)
    ]
    if sum(map(len, tables)) == len(dataset) and "[" not in split:
        return tables
    # A slice such as train[:10%] is only a part of its files.
    part = cache / "tables" / f"{digest(name, source.subset, [table.fingerprint for table in tables])}.arrow"
    if not part.exists():
        write_arrow(dataset.data.to_batches(), part)
    return [ArrowTable(part, name, None, cache)]


def _require_revision(name: str, revision: str, loaded: str) -> None:
    """When the Hub fails, `datasets` takes its newest cached copy, of any commit. That is its folder's name."""
    reference = Path(constants.HF_HUB_CACHE) / f"datasets--{name.replace('/', '--')}" / "refs" / revision
    wanted = reference.read_text() if reference.is_file() else revision
    require(
        loaded == wanted or not re.fullmatch("[0-9a-f]{40}", loaded),
        f"The Hub did not give revision {revision} of {name}, and the cache gives another commit ({loaded[:8]}). "
        "Check the network and HF_HUB_OFFLINE.",
    )
