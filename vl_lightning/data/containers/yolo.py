"""A YOLO detection dataset, by its data.yaml."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from vl_lightning.data.containers.folders import visible_files
from vl_lightning.data.containers.splits import choose_split
from vl_lightning.data.containers.stored import StoredTable
from vl_lightning.data.containers.streams import Rows
from vl_lightning.data.containers.table import fingerprint_of
from vl_lightning.data.limits import brief
from vl_lightning.data.media.kinds import kind_of
from vl_lightning.errors import RowError, UserError, require


def open_yolo(path: Path, split: str, cache: Path) -> StoredTable:
    try:
        settings = yaml.load(path.read_bytes(), yaml.BaseLoader)  # all as text: a class may be named "no"
    except yaml.YAMLError as error:
        raise UserError(f"{path} is not valid YAML: {error}") from None
    names = settings.get("names") if isinstance(settings, dict) else None
    require(isinstance(names, list | dict), f"{path} is no YOLO data.yaml: it lacks the classes' `names`.")
    labels = {str(number): name for number, name in enumerate(names)} if isinstance(names, list) else dict(names or {})
    entries = settings[choose_split(split, [key for key in ("train", "val", "test") if settings.get(key)], str(path))]
    roots = [path.absolute().parent / str(settings.get("path", "")), path.absolute().parent]
    listed = entries if isinstance(entries, list) else [entries]
    images = [image for entry in listed for image in _images(str(entry), roots, path)]
    files = list(map(_label_file, images))
    require(
        any(file.is_file() for file in files) or not files,
        f"No image of {path} has a label file, such as {files and files[0]}. Put labels/ beside images/.",
    )

    def rows() -> Rows:
        for image, file in zip(images, files, strict=True):
            yield _row(image, file, labels, has_keypoints="kpt_shape" in settings)

    return StoredTable(str(path), None, fingerprint_of([path, *files], images), cache, rows)


def _images(entry: str, roots: list[Path], path: Path) -> Iterator[Path]:
    """Some exports write ../train/images for train/images."""
    candidates = (root / spelling for root in roots for spelling in (entry, entry.removeprefix("../")))
    found = next((candidate for candidate in candidates if candidate.exists()), None)
    if found is None:
        raise UserError(f"{path} names {entry}, which is not in {roots[0]}. Correct that, or its `path`.")
    if found.is_dir():
        yield from sorted(file for file in visible_files(found) if kind_of(file.name) == "image")
    else:
        lines = found.read_text(encoding="utf-8-sig", errors="replace").splitlines()
        yield from (found.parent / line.strip() for line in lines if line.strip())


def _label_file(image: Path) -> Path:
    return Path("/labels/".join(str(image).rsplit("/images/", 1))).with_suffix(".txt")


def _row(image: Path, file: Path, labels: dict[str, Any], has_keypoints: bool) -> tuple[str, str | RowError]:
    """An image without a label file shows no object."""
    lines = file.read_text(encoding="utf-8-sig", errors="replace").splitlines() if file.is_file() else []
    detections = []
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            kind, *values = map(float, line.split())
            box = _box(values[:4] if has_keypoints else values)
            detections.append({"bbox": box, "label": labels[f"{kind:g}"], "bbox_type": "norm1"})
        except (ValueError, KeyError):
            remedy = "Write the number of a class in `names`, then x, y, width and height or an outline, as fractions."
            return f"{file}:{number}", RowError("bad label", brief(line), remedy)
    return str(file if lines else image), json.dumps({"image": str(image), "detections": detections})


def _box(values: list[float]) -> list[float]:
    if len(values) >= 6 and len(values) % 2 == 0:
        xs, ys = values[::2], values[1::2]
        return [min(xs), min(ys), max(xs), max(ys)]
    x, y, width, height = values
    return [x - width / 2, y - height / 2, x + width / 2, y + height / 2]
