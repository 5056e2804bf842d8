"""Telling which tool wrote a folder, and pairing its files with their images."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from vl_lightning.data.containers import sniff
from vl_lightning.data.containers.annotations import labelme, xml_tools, yolo
from vl_lightning.data.containers.annotations.finding import spellings_of
from vl_lightning.data.containers.annotations.form import Picture
from vl_lightning.data.containers.annotations.records import AnnotatedTable, picture_rows
from vl_lightning.data.containers.decoding import lines_of
from vl_lightning.data.containers.listing import Partners, absolute, is_picture, visible_files
from vl_lightning.data.containers.splits import Request, media_of_split, require_no_parts, split_called
from vl_lightning.data.containers.table import Table, fingerprint_of
from vl_lightning.errors import RowError

Reader = Callable[[Path], Picture]


@dataclass
class _Files:
    """Of a tool that saves a file for each image."""

    annotations: list[Path]
    images: list[Path]
    lists: list[Path] = field(default_factory=list)
    """They may name each split's images."""
    names: list[Path] = field(default_factory=list)
    """They list the classes."""
    folder: Path | None = None
    """Its subfolders may be splits. None where the source names the files themselves."""


def open_annotated(files: list[Path], folder: Path, name: str, request: Request) -> Table | None:
    """A folder of images and annotations, if it is one. `files` are all that it holds."""
    images = [file for file in files if is_picture(file)]
    tools = {file: xml_tools.tool_of(file) for file in files if file.suffix.lower() == ".xml"}
    if cvat := [file for file, tool in tools.items() if tool == "cvat"]:
        chosen = media_of_split(cvat, folder, request) if len(cvat) > 1 else cvat
        return _open_cvat(chosen, folder, name, request)
    if "voc" in tools.values():
        lists = [file for file in files if [part.lower() for part in file.parts[-3:-1]] == ["imagesets", "main"]]
        return _open_paired(xml_tools.read_voc, _Files(list(tools), images, lists, folder=folder), name, request)
    annotations = [file for file in files if file.suffix.lower() == ".json"]
    if any(map(labelme.is_labelme, annotations[:20])):
        return _open_paired(labelme.read, _Files(annotations, images, folder=folder), name, request)

    names = list(filter(yolo.is_names, files))
    texts = [file for file in files if file.suffix.lower() == ".txt" and not yolo.is_names(file)]
    settings = [file for file in files if yolo.is_settings(file) and file.parent == folder]
    if texts and not names and len(settings) == 1 and any("labels" in file.parts for file in texts):
        return yolo.open_settings(settings[0], request)
    lists = [file for file in texts if _split_of_list(file, request) and _lists_images(file)]
    labels = sorted(set(texts).difference(lists))
    if not (names and any(map(yolo.may_be_labels, labels))):
        return None
    reader = partial(yolo.read, labels=yolo.class_names(names))
    return _open_paired(reader, _Files(labels, images, lists, names, folder), name, request)


def open_annotation_files(files: list[Path], request: Request) -> Table | None:
    """The files that a source names by a path or a glob, if they are annotations."""
    first = files[0]
    folder = absolute(first).parent
    if len(files) == 1 and yolo.is_settings(first):
        return yolo.open_settings(first, request)
    if len(files) == 1 and first.suffix.lower() == ".txt" and _lists_images(first):
        return _open_yolo_list(first, request)
    files = list(map(absolute, files))
    images = [file for file in files if is_picture(file)]
    others = sorted(set(files).difference(images))
    tool = others and xml_tools.tool_of(others[0])
    if tool == "cvat":
        return _open_cvat(others, folder, request.source.path, request)
    if not (tool or others and labelme.is_labelme(others[0])):
        return None
    require_no_parts(request.source.path, request)
    reader = xml_tools.read_voc if tool else labelme.read
    return _open_paired(reader, _Files(others, images), request.source.path, request)


def _lists_images(path: Path) -> bool:
    return sniff.plain_form(sniff.read_head(path, path)) == "list"


def _split_of_list(path: Path, request: Request) -> bool:
    return bool(split_called(path.stem)) or path.stem in ("trainval", request.source.split)


def _open_yolo_list(path: Path, request: Request) -> Table | None:
    folder = absolute(path).parent
    names = [file for file in sorted(folder.iterdir()) if yolo.is_names(file)]
    if not names:
        return None
    require_no_parts(path, request)
    images = yolo.listed_images(path)
    labels = [file for file in map(yolo.label_file, images) if file.is_file()]
    reader = partial(yolo.read, labels=yolo.class_names(names))
    return _open_paired(reader, _Files(labels, images, names=names), str(path), request)


def _open_cvat(files: list[Path], folder: Path, name: str, request: Request) -> Table:
    def pictures() -> Iterator[Picture]:
        for file in files:
            read = list(xml_tools.read_cvat(file))
            subsets = sorted({picture.origin["subset"] or "default" for picture in read})
            is_divided = any(map(split_called, subsets)) or request.source.split and len(files) == 1
            chosen = request.choose(subsets, file) if is_divided else None
            for picture in read:
                subset = picture.origin.pop("subset") or "default"
                # A project's export has its images in images/<subset>/.
                nearby = [file.parent / "images" / subset, file.parent / "images", file.parent]
                paths = [place / picture.image for place in nearby if picture.image and not request.source.media_root]
                named = f"{subset}/{picture.image}" if len(subsets) > 1 else picture.image
                picture.image = next((str(path) for path in paths if path.is_file()), named)
                if chosen in (None, subset):
                    yield picture

    fingerprint = fingerprint_of(files, request.settings)
    root = files[0].parent if len(files) == 1 else folder
    return AnnotatedTable(name, root, fingerprint, request, lambda: picture_rows(pictures(), request))


def _open_paired(read: Reader, files: _Files, name: str, request: Request) -> Table:
    lists = [file for file in files.lists if _split_of_list(file, request)]
    images = files.images or _images_near(files.annotations, request)

    def pictures() -> Iterator[Picture]:
        paired = _paired(files.annotations, read, images, with_unlabelled=bool(files.images))
        if lists:
            return _listed(paired, lists, name, request)
        chosen = set(media_of_split(list(paired), files.folder, request) if files.folder else paired)
        return (picture for path, picture in paired.items() if path in chosen)

    root = files.folder or (files.annotations or images)[0].parent
    fingerprint = fingerprint_of([*files.annotations, *lists, *files.names], images, request.settings)
    return AnnotatedTable(name, root, fingerprint, request, lambda: picture_rows(pictures(), request))


def _images_near(annotations: list[Path], request: Request) -> list[Path]:
    """For annotations that were given without their images."""
    images: list[Path] = []
    for folder in sorted({file.parent for file in annotations}):
        images += folder.iterdir()
        for sibling in (folder.parent / name for name in ("images", "JPEGImages")):
            images += visible_files(sibling) if sibling.is_dir() else []
    return [] if request.source.media_root else sorted({file for file in images if is_picture(file)})


def _paired(annotations: list[Path], read: Reader, images: list[Path], with_unlabelled: bool) -> dict[Path, Picture]:
    """By the path of the annotation, or of an image that has none. The files' own names count before those inside."""
    partners = Partners(images)
    present = set(images)
    pictures = {}
    described: set[str] = set()
    for file in annotations:
        pictures[file] = picture = read(file)
        spellings = spellings_of(picture.image) if picture.image else []
        paths = [Path(os.path.normpath(file.parent / spelling)) for spelling in spellings]
        found = partners.of(file) or [path for path in paths if path in present][:1]
        if not found and paths and is_picture(paths[-1]):
            found = partners.of(file.with_name(f"{paths[-1].name}.txt"))
        found = [image for image in found if image.name in spellings] or found
        if len(found) > 1:
            picture.fault = RowError("several images", f"{found[0]} and {found[1]} have its name", "Rename one.")
        if found:
            picture.image = str(found[0])
            described.update(map(str, found))
        if picture.embedded and not partners.of(file):
            picture.image = picture.embedded
    # Folders without any annotated image, whose files have the names of those that are, hold masks.
    stems = {Path(image).stem for image in described}
    folders = {Path(image).parent for image in described}
    for image in images if with_unlabelled else ():
        if str(image) not in described and (image.parent in folders or image.stem not in stems):
            pictures[image] = Picture(str(image), str(image), id=image.stem, is_labelled=False)
    return pictures


def _listed(pictures: dict[Path, Picture], lists: list[Path], name: str, request: Request) -> Iterator[Picture]:
    """The pictures that a split's list names: by their stems in VOC, and by their paths in YOLO."""
    splits = sorted({file.stem for file in lists})
    if "train" not in splits and "trainval" in splits and request.split == "train":
        chosen = "trainval"
    else:
        chosen = request.choose(splits, name)
    by_image = {Path(picture.image or path): picture for path, picture in pictures.items()}
    for file in (file for file in lists if file.stem == chosen):
        if _lists_images(file) and file.parent.name.lower() != "main":
            for image in yolo.listed_images(file):
                yield by_image.get(image) or Picture(str(file), str(image), is_labelled=False)
            continue
        root = file.parents[2]
        by_stem = {path.stem: picture for path, picture in reversed(pictures.items()) if path.is_relative_to(root)}
        for number, line in enumerate(lines_of(file), 1):
            if stem := line.strip().replace("\\", "/").rpartition("/")[2]:
                fault = RowError("missing file", f"nothing in {root} is named {stem}", "Add it, or remove the line.")
                yield by_stem.get(stem) or by_stem.get(Path(stem).stem) or Picture(f"{file}:{number}", fault=fault)
