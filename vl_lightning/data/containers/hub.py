"""Datasets on the Hugging Face Hub. `datasets` downloads them as Arrow files, and runs no code of theirs."""

from pathlib import Path

from vl_lightning.data.containers.splits import choose_split
from vl_lightning.data.containers.table import Table
from vl_lightning.errors import UserError
from vl_lightning.files import digest
from vl_lightning.options import Source


def open_hub(source: Source, split: str, cache: Path) -> list[Table]:
    import datasets

    from vl_lightning.data.containers.arrow import ArrowTable, write_arrow

    try:
        dataset = datasets.load_dataset(source.path, source.subset, split=source.split)
    except Exception as error:  # The Hub, the network and each file format have error types of their own.
        raise UserError(
            f"{source.path} is no file or folder here, and cannot be loaded as a Hub dataset: {error}"
        ) from error
    if source.split is None:
        split = choose_split(split, list(dataset), source.path)
        dataset = dataset[split]
    name = f"{source.path}[{split}]"
    files = [Path(entry["filename"]) for entry in dataset.cache_files]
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
