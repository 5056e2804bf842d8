"""From a source's path to its tables."""

import glob
import os
import re
from pathlib import Path

from vl_lightning.data.containers import sniff
from vl_lightning.data.containers.annotations import labelme, yolo
from vl_lightning.data.containers.annotations.objects import with_objects_as_boxes
from vl_lightning.data.containers.annotations.opening import open_annotated, open_annotation_files
from vl_lightning.data.containers.folders import TarTable, open_media
from vl_lightning.data.containers.held import HeldPath, HeldTable
from vl_lightning.data.containers.hub import open_hub
from vl_lightning.data.containers.listing import absolute, is_media, is_no_data, visible_files
from vl_lightning.data.containers.splits import (
    Request,
    files_of_split,
    media_of_split,
    require_no_parts,
    split_named_in,
)
from vl_lightning.data.containers.table import Table
from vl_lightning.data.containers.text import open_text, open_workbook
from vl_lightning.data.media.kinds import kind_of
from vl_lightning.errors import UserError, did_you_mean, require
from vl_lightning.files import read_json
from vl_lightning.options import Source

_ARROW_ENDINGS = (".parquet", ".arrow", ".feather")
_WORKBOOK_ENDINGS = (".xlsx", ".xlsm")
_TEXT_ENDINGS = (".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".txt", ".gz")
_DATA_ENDINGS = (*_TEXT_ENDINGS, *_WORKBOOK_ENDINGS, ".tar", *_ARROW_ENDINGS)
_UNREADABLE_DATA = (".xls", ".ods", ".zst", ".xz", ".bz2")  # in a folder they get their error, and are not passed over
_OTHER_ENDINGS = (".pt", ".safetensors", ".zip", ".yaml", ".yml", ".xml")
_NOT_DATA = ("dataset_info.json", "dataset_infos.json", "notes.json")
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


def open_tables(source: Source, use: str, cache: Path) -> list[Table]:
    """The source's tables, in a fixed order. `use` is train, validation, test or predict."""
    request = Request(source, use, cache)
    try:
        tables = _open(request)
    except OSError as error:
        raise UserError(
            f"Cannot open {source.path}: {error}. It must be readable, and the cache {cache} writable with room left."
        ) from error
    require(any(map(len, tables)), f"{source.path} has no rows.")
    return with_objects_as_boxes(tables, request)


def _open(request: Request) -> list[Table]:
    source = request.source
    if isinstance(source.path, HeldPath):
        require(not source.split, f"`split` chooses nothing in a {source.path}. Give that split's records.")
        return [HeldTable(source.path.records, source.name or str(source.path))]
    require(source.path.strip() and "\0" not in source.path, f"The data source {source.path!r} is not a path.")
    path = Path(os.path.expanduser(source.path))
    if not path.exists() and _is_hub_id(source.path):
        return open_hub(source, request.split, request.cache)
    for setting, value in (("subset", source.subset), ("revision", source.revision)):
        require(not value, f"`{setting}` is for Hub datasets, and {source.path} is a local path. Remove it.")
    if path.is_dir():
        return _open_folder(path, request)
    if path.exists():
        require(path.is_file(), f"{source.path} is a pipe or a device. Save the data to a file.")
        files = [path]
    else:
        files = sorted(Path(match) for match in glob.glob(str(path), recursive=True) if os.path.isfile(match))
    if not files:
        hint = did_you_mean(path.name, os.listdir(path.parent)) if path.parent.is_dir() else ""
        raise UserError(f"{source.path}: no such file or folder (the working folder is {Path.cwd()}).{hint}")
    if table := open_annotation_files(files, request):
        return [table]
    if any(is_media(file.name) for file in files):
        require_no_parts(path, request)
        captions = [file.with_suffix(".txt") for file in files if file.with_suffix(".txt").is_file()]
        matches = {file.absolute() for file in (*files, *captions) if not is_no_data(file.name)}
        return [open_media(list(matches), None, source.path, request)]
    return [_open_file(file, request) for file in files]


def _is_hub_id(name: str) -> bool:
    if not _HUB_ID.fullmatch(name) or name.lower().endswith(_DATA_ENDINGS + _OTHER_ENDINGS):
        return False
    return not Path(name).parent.is_dir() and not kind_of(name)


def _open_folder(folder: Path, request: Request) -> list[Table]:
    if (folder / "dataset_dict.json").is_file():
        splits = [item.name for item in sorted(folder.iterdir()) if (item / "state.json").is_file()]
        return _open_saved(folder / request.choose(splits, request.source.path), folder, request.cache)
    if (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file():
        return _open_saved(folder, folder, request.cache)
    if (folder / "data.yaml").is_file():
        return [yolo.open_settings(folder / "data.yaml", request)]
    tables = _data_files([item for item in sorted(folder.iterdir()) if not is_no_data(item.name)])
    files = [] if tables else visible_files(folder)
    if tables := tables or _data_files(files):
        return [_open_file(file, request.without_split()) for file in files_of_split(tables, folder, request)]
    root = absolute(folder)
    files = [root / file.relative_to(folder) for file in files]
    if table := open_annotated(files, root, str(folder), request):
        return [table]
    require(
        any(is_media(file.name) for file in files),
        f"{folder} holds no image, video or data file ({', '.join(_DATA_ENDINGS)}).",
    )
    return [_open_media_folder(files, root, str(folder), request)]


def _open_media_folder(files: list[Path], root: Path, name: str, request: Request) -> Table:
    chosen = media_of_split(files, root, request)
    tops = {file.relative_to(root).parts[0] for file in chosen}
    is_a_subfolder = len(tops) == 1 and split_named_in(min(tops), request) and (root / min(tops)).is_dir()
    # What lies outside the splits' folders, and is no media, may annotate any of them.
    outside = [
        file
        for file in files
        if not is_media(file.name) and not any(split_named_in(part, request) for part in file.relative_to(root).parts)
    ]
    return open_media(list({*chosen, *outside}), root.joinpath(*tops) if is_a_subfolder else root, name, request)


def _open_file(path: Path, request: Request) -> Table:
    ending = path.suffix.lower()
    require(not path.name.lower().endswith((".tar.gz", ".tgz")), f"{path} is compressed. Unpack it to a plain .tar.")
    if ending in _WORKBOOK_ENDINGS:
        return open_workbook(path, request)
    if ending == ".tar":
        require_no_parts(path, request)
        return TarTable(path, request)
    if sniff.is_arrow_or_parquet(path):
        require_no_parts(path, request)
        return _open_arrow(path, path.absolute().parent, request.cache)
    if ending in _ARROW_ENDINGS:
        sniff.read_head(path, path)  # Names the likely causes.
        raise UserError(f"{path} is not a Parquet or Arrow file. Write or download it again.")
    return open_text(path, request)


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
    """A text that is named after an image or video describes that one, and is no table."""
    media = {name for path in paths if kind_of(path.name) for name in (path.stem, path.name)}

    def is_table(path: Path) -> bool:
        ending = path.suffix.lower()
        if ending not in _DATA_ENDINGS + _UNREADABLE_DATA or path.name in _NOT_DATA:
            return False
        if ending in (".txt", ".json") and path.stem in media or not path.is_file():
            return False
        if ending == ".txt":
            return sniff.plain_form(sniff.read_head(path, path)) not in (None, "list")
        return not labelme.is_labelme(path)

    return list(filter(is_table, paths))
