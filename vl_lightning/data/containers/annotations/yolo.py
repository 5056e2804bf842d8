"""YOLO: a text file of boxes for each image, with the classes' names in a data.yaml or a list."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from vl_lightning.data.containers.annotations.finding import spellings_of
from vl_lightning.data.containers.annotations.form import Picture, number, points_of, rectangle
from vl_lightning.data.containers.annotations.records import AnnotatedTable, picture_rows
from vl_lightning.data.containers.decoding import lines_of, text_of
from vl_lightning.data.containers.listing import IMAGE_FOLDER, absolute, is_picture, visible_files
from vl_lightning.data.containers.splits import Request, split_called
from vl_lightning.data.containers.table import fingerprint_of
from vl_lightning.data.limits import brief
from vl_lightning.errors import RowError, UserError, require

_NAME_LISTS = ("classes.txt", "labels.txt", "names.txt", "_darknet.labels")


def is_names(path: Path) -> bool:
    return path.name.lower() in _NAME_LISTS or path.suffix.lower() == ".names"


def is_settings(path: Path) -> bool:
    return path.suffix.lower() in (".yaml", ".yml")


def may_be_labels(path: Path) -> bool:
    """As against a caption, which starts with a word."""
    with path.open("rb") as file:
        return not file.read(16).lstrip(b"\xef\xbb\xbf \r\n")[:1].isalpha()


def class_names(files: list[Path]) -> dict[str, str]:
    """By their numbers, from lists that must agree."""
    lists = {file: text_of(file.read_bytes(), file).rstrip().split("\n") for file in files}
    for file, names in lists.items():
        require(names == lists[files[0]], f"{files[0]} and {file} list different classes. Remove the wrong one.")
    return {str(place): name.strip() for place, name in enumerate(lists[files[0]])}


def read(file: Path, labels: dict[str, str], has_keypoints: bool = False) -> Picture:
    picture = Picture(str(file), file.stem, in_fractions=True)
    remedy = "Write the number of a listed class, then x, y, width and height or an outline, as fractions."
    with picture.reading(remedy):
        for line_number, line in enumerate(lines_of(file), 1):
            try:
                _add(picture, line, labels, has_keypoints)
            except (ValueError, KeyError):
                picture.where = f"{file}:{line_number}"
                raise RowError("bad label", brief(line.strip()), remedy) from None
    return picture


def _add(picture: Picture, line: str, labels: dict[str, str], has_keypoints: bool) -> None:
    if not line.strip():
        return
    kind, *values = map(number, line.split())
    if has_keypoints:
        values = values[:4]
        picture.left_out.add("point")
    if len(values) == 4:
        x, y, width, height = values
        points = rectangle(x - width / 2, y - height / 2, width, height)
    else:
        points = points_of(values)
    if len(points) < 3 or max(values) > 1.5:
        raise ValueError(line)
    picture.add(labels[f"{kind:g}"], points)


def open_settings(path: Path, request: Request) -> AnnotatedTable:
    """A data.yaml. By its rule, an image without a label file shows no object."""
    settings = _settings(path)
    names = settings["names"]
    labels = {str(place): name for place, name in enumerate(names)} if isinstance(names, list) else names
    splits = [key for key, value in settings.items() if value and (split_called(key) or key == request.source.split)]
    require(splits, f"{path} names no images. Add a line such as `train: images/train`.")
    entries = settings[request.choose(splits, path)]
    folder = absolute(path).parent
    roots = [folder / str(settings.get("path", "")), folder]
    listed = entries if isinstance(entries, list) else [entries]
    images = [image for entry in listed for image in _images(str(entry), roots, path)]
    files = list(map(label_file, images))
    is_labelled = any(file.is_file() for file in files)
    for file in files[:1]:
        require(
            is_labelled or request.predicting,
            f"No image of {path} has a label file, such as {file}. Put labels/ beside images/.",
        )

    def pictures() -> Iterator[Picture]:
        for image, file in zip(images, files, strict=True):
            if file.is_file():
                picture = read(file, labels, has_keypoints="kpt_shape" in settings)
            else:
                note = "an image without a label file is learned as empty, as YOLO does"
                picture = Picture(str(image), is_labelled=is_labelled, notes={note} if is_labelled else set())
            picture.image = str(image)
            yield picture

    fingerprint = fingerprint_of([path, *files], images, request.settings)
    return AnnotatedTable(str(path), folder, fingerprint, request, lambda: picture_rows(pictures(), request))


def _settings(path: Path) -> dict[str, Any]:
    try:
        settings = yaml.load(text_of(path.read_bytes(), path), yaml.BaseLoader)  # all as text: a class may be "no"
    except (yaml.YAMLError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        where = f"{path}:{mark.line + 1}" if mark else path
        raise UserError(f"{where}: invalid YAML: {getattr(error, 'problem', error)}. Correct the file.") from None
    require(
        isinstance(settings, dict) and isinstance(settings.get("names"), list | dict),
        f"{path} is no YOLO data.yaml: it lacks the classes' `names`. Rows are read from JSON, not from YAML.",
    )
    return settings


def _images(entry: str, roots: list[Path], path: Path) -> list[Path]:
    found = _found(entry, roots)
    if found is None:
        raise UserError(f"{path} names {entry}, which is not in {roots[0]}. Correct that, or its `path`.")
    if found.is_dir():
        return [file for file in visible_files(found) if is_picture(file)]
    return listed_images(found)


def listed_images(path: Path) -> list[Path]:
    names = (line.strip() for line in lines_of(path) if line.strip())
    folder = absolute(path).parent
    return [_found(name, [folder, folder / "images"]) or folder / name for name in names]


def _found(name: str, roots: list[Path]) -> Path | None:
    """Exports write ../train/images for train/images, and data/ before a list's paths."""
    whole, *ends = spellings_of(name)
    # Of val/images, the last part alone would find the images of every split.
    spellings = [whole, *(end for end in ends if not IMAGE_FOLDER.fullmatch(end))]
    candidates = (Path(os.path.normpath(root / spelling)) for spelling in spellings for root in roots)
    return next((candidate for candidate in candidates if candidate.exists()), None)


def label_file(image: Path) -> Path:
    """In labels/ for an image in images/, or else beside it."""
    beside = image.with_suffix(".txt")
    apart = Path("/labels/".join(str(beside).rsplit("/images/", 1)))
    return beside if beside.is_file() and not apart.is_file() else apart
