"""From a source's path to its tables."""

import glob
import os
import re
from pathlib import Path

from vl_lightning.data.containers import sniff
from vl_lightning.data.containers.folders import TarTable, open_media, visible_files
from vl_lightning.data.containers.held import HeldPath, HeldTable
from vl_lightning.data.containers.hub import open_hub
from vl_lightning.data.containers.splits import choose_split, files_of_split, folder_of_split
from vl_lightning.data.containers.table import Table
from vl_lightning.data.containers.text import open_text
from vl_lightning.data.containers.yolo import open_yolo
from vl_lightning.data.media.kinds import kind_of
from vl_lightning.errors import UserError, did_you_mean, require
from vl_lightning.files import read_json
from vl_lightning.options import Source

_ARROW_ENDINGS = (".parquet", ".arrow", ".feather")
_DATA_ENDINGS = (".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".txt", ".gz", ".xlsx", ".tar", *_ARROW_ENDINGS)
_OTHER_ENDINGS = (".pt", ".safetensors", ".zip", ".yaml", ".yml")
_NOT_DATA = ("dataset_info.json", "dataset_infos.json")
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


def open_tables(source: Source, split: str, cache: Path) -> list[Table]:
    """The source's tables, in a fixed order. `source.split` wins over `split`; conversions are kept in `cache`."""
    try:
        tables = _open(source, source.split or split, cache)
    except OSError as error:
        raise UserError(
            f"Cannot open {source.path}: {error}. It must be readable, and the cache {cache} writable with room left."
        ) from error
    require(any(map(len, tables)), f"{source.path} has no rows.")
    return tables


def _open(source: Source, split: str, cache: Path) -> list[Table]:
    if isinstance(source.path, HeldPath):
        return [HeldTable(source.path.records, source.name or str(source.path))]
    require(source.path.strip() and "\0" not in source.path, f"The data source {source.path!r} is not a path.")
    path = Path(os.path.expanduser(source.path))
    if not path.exists() and _is_hub_id(source.path):
        return open_hub(source, split, cache)
    require(not source.subset, f"`subset` is for Hub datasets, and {source.path} is a local path. Remove it.")
    if (path / "dataset_dict.json").is_file():
        splits = [item.name for item in sorted(path.iterdir()) if (item / "state.json").is_file()]
        return _open_saved(path / choose_split(split, splits, source.path), path, cache)
    if (path / "state.json").is_file() and (path / "dataset_info.json").is_file():
        return _open_saved(path, path, cache)
    if (yolo := path / "data.yaml").is_file() or (yolo := path).suffix.lower() in (".yaml", ".yml") and path.is_file():
        return [open_yolo(yolo, split, cache)]
    if path.is_dir():
        files = _data_files(list(path.iterdir())) or _data_files(list(visible_files(path)))
        if not files:
            return [_open_media_folder(folder_of_split(path, split, asked=source.split is not None), cache)]
        files = files_of_split(files, path, split, asked=source.split is not None)
    elif path.exists():
        require(path.is_file(), f"{source.path} is a pipe or a device. Save the data to a file.")
        files = [path]
    else:
        files = sorted(Path(match) for match in glob.glob(str(path), recursive=True) if os.path.isfile(match))
        if not files:
            hint = did_you_mean(path.name, os.listdir(path.parent)) if path.parent.is_dir() else ""
            raise UserError(f"{source.path}: no such file or folder (the working folder is {Path.cwd()}).{hint}")
    if any(kind_of(file.name) in ("image", "video") for file in files):
        captions = [file.with_suffix(".txt") for file in files if file.with_suffix(".txt").is_file()]
        return [open_media(list({*files, *captions}), None, source.path, cache)]
    return [_open_file(file, source, cache) for file in files]


def _is_hub_id(name: str) -> bool:
    if not _HUB_ID.fullmatch(name) or name.lower().endswith(_DATA_ENDINGS + _OTHER_ENDINGS):
        return False
    return not Path(name).parent.is_dir() and not kind_of(name)


def _open_media_folder(folder: Path, cache: Path) -> Table:
    files = list(visible_files(folder))
    require(
        any(kind_of(file.name) in ("image", "video") for file in files),
        f"{folder} holds no image, video or data file ({', '.join(_DATA_ENDINGS)}).",
    )
    return open_media(files, folder, str(folder), cache)


def _open_file(path: Path, source: Source, cache: Path) -> Table:
    if path.suffix.lower() == ".tar":
        return TarTable(path, cache)
    require(not path.name.lower().endswith((".tar.gz", ".tgz")), f"{path} is compressed. Unpack it to a plain .tar.")
    if sniff.is_arrow_or_parquet(path):
        return _open_arrow(path, path.absolute().parent, cache)
    if path.suffix.lower() in _ARROW_ENDINGS:
        sniff.read_head(path, path)  # Names the likely causes.
        raise UserError(f"{path} is not a Parquet or Arrow file. Write or download it again.")
    return open_text(path, source, cache)


def _open_saved(path: Path, folder: Path, cache: Path) -> list[Table]:
    """A folder that `datasets` wrote with `save_to_disk`."""
    try:
        files = [path / entry["filename"] for entry in read_json(path / "state.json")["_data_files"]]
    except (KeyError, TypeError):
        raise UserError(f"{path / 'state.json'} lists no data files. Save the dataset again.") from None
    return [_open_arrow(file, folder.absolute(), cache) for file in files]


def _open_arrow(path: Path, root: Path, cache: Path) -> Table:
    from vl_lightning.data.containers.arrow import ArrowTable

    return ArrowTable(path, str(path), root, cache)


def _data_files(paths: list[Path]) -> list[Path]:
    """A file that is named after an image or video beside it describes that one, and is no table."""
    described = {path.with_suffix("") for path in paths if kind_of(path.name)}
    files = [
        path
        for path in paths
        if path.suffix.lower() in _DATA_ENDINGS
        and path.name[0] not in ".~"
        and not (path.suffix in (".txt", ".json") and path.with_suffix("") in described)
        and path.name not in _NOT_DATA
        and path.is_file()
    ]
    return sorted(file for file in files if file.suffix != ".txt" or sniff.is_charades(sniff.read_head(file, file)[1]))
