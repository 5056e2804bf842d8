"""Pascal VOC, and CVAT for images."""

import math
import re
from collections.abc import Iterator
from pathlib import Path
from xml.etree.ElementTree import Element, ParseError

from defusedxml import DefusedXmlException, ElementTree

from vl_lightning.data.containers.annotations.form import (
    Picture,
    ellipse,
    is_set,
    number,
    points_of,
    rectangle,
    size_of,
)
from vl_lightning.errors import RowError, require

_ROOT = re.compile(rb"<(annotations?)[\s>/]", re.IGNORECASE)
_FIRST_TAG = re.compile(rb"<\w[^>]*>")
_CORNERS = ("xmin", "ymin", "xmax", "ymax")
_VOC_REMEDY = "Give each <object> a <name>, and a <bndbox> with xmin, ymin, xmax and ymax."
_CVAT_REMEDY = 'Export it again as "CVAT for images".'
_CVAT_LEFT_OUT = {"points": "point", "polyline": "line"}


def tool_of(path: Path) -> str | None:
    """voc or cvat, by the file's first tag."""
    if path.suffix.lower() != ".xml":
        return None
    with path.open("rb") as file:
        tag = _FIRST_TAG.search(file.read(4096).replace(b"\0", b""))  # XML may be UTF-16
    root = tag and _ROOT.match(tag[0])
    return {b"annotation": "voc", b"annotations": "cvat"}[root[1].lower()] if root else None


def _parsed(path: Path) -> Element:
    """With its tags in lower case."""
    try:
        root = ElementTree.fromstring(path.read_bytes())
    except DefusedXmlException:
        raise RowError(
            "XML entity", f"{path} declares entities", "Remove its <!DOCTYPE>, and spell them out."
        ) from None
    except (ParseError, ValueError, LookupError) as error:
        raise RowError("invalid XML", f"{path}: {error}", "Correct the file, and save it as UTF-8.") from None
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2].lower()
    return root


def read_voc(path: Path) -> Picture:
    picture = Picture(str(path), id=path.stem)
    with picture.reading(_VOC_REMEDY):
        root = _parsed(path)
        named = (root.findtext("filename") or root.findtext("path") or "").strip()
        picture.image = named or path.stem
        picture.size = size_of(*((root.findtext(f"size/{side}") or "").strip() for side in ("width", "height")))
        objects = root.findall("object")
        if not objects and any(element.tag in ("object", "bndbox", "item") for element in root.iter()):
            raise ValueError("its objects are not directly in <annotation>")
        for item in objects:
            if not is_set(item.findtext("deleted")):
                _add_voc_object(picture, item)
    return picture


def _add_voc_object(picture: Picture, item: Element) -> None:
    name = item.findtext("name")
    if (turned := item.find("robndbox")) is not None:  # roLabelImg's
        x, y, width, height, angle = (number(turned.findtext(key)) for key in ("cx", "cy", "w", "h", "angle"))
        picture.add(name, rectangle(x - width / 2, y - height / 2, width, height, math.degrees(angle)))
    elif boxes := item.findall("bndbox"):
        rotations = item.findall("attributes/attribute[name='rotation']/value")  # CVAT's
        for box in boxes:
            corners = [number(box.findtext(key)) for key in _CORNERS]
            left, right = sorted(corners[::2])
            top, bottom = sorted(corners[1::2])
            # The original counts whole pixels from 1. For writers that count from 0, this errs by one pixel.
            if min(left, top) >= 1 and all(value.is_integer() for value in corners):
                left -= 1
                top -= 1
            degrees = number(rotations[0].text) if rotations else 0
            picture.add(name, rectangle(left, top, right - left, bottom - top, degrees))
    elif (polygon := item.find("polygon")) is not None:
        picture.add(name, points_of(part.text for part in polygon.iter() if re.fullmatch(r"[xy]\d*", part.tag)))
    else:
        raise KeyError("bndbox")


def read_cvat(path: Path) -> Iterator[Picture]:
    root = _parsed(path)
    require(
        root.find("track") is None,
        f'{path} has a <track>, as CVAT saves for a video. Tracks are not read: export it as "CVAT for images".',
    )
    images = root.findall("image")
    require(images, f"{path} has no <image>, so it is not CVAT's. Export the annotations as COCO or Pascal VOC.")
    kinds = {shape.tag for image in images for shape in image}
    for place, image in enumerate(images):
        picture = Picture(f"{path}:image[{place}]", image.get("name"), image.get("name"), is_labelled=bool(kinds))
        picture.origin["subset"] = image.get("subset")
        with picture.reading(_CVAT_REMEDY):
            picture.image = image.attrib["name"]
            picture.size = size_of(image.get("width"), image.get("height"))
            tags = [tag.attrib["label"] for tag in image.findall("tag")]
            if tags and kinds == {"tag"}:
                picture.answers["tag"] = ", ".join(tags)
            elif tags:
                picture.notes.add("the images' tags are left out, as the boxes are learned")
            for shape in image:
                _add_cvat_shape(picture, shape)
        yield picture


def _add_cvat_shape(picture: Picture, shape: Element) -> None:
    label = shape.get("label")
    degrees = number(shape.get("rotation") or 0)
    if shape.tag == "box":
        left, top, right, bottom = (number(shape.attrib[key]) for key in ("xtl", "ytl", "xbr", "ybr"))
        picture.add(label, rectangle(left, top, right - left, bottom - top, degrees))
    elif shape.tag == "polygon":
        picture.add(label, points_of(re.split("[,;]", shape.attrib["points"].strip("; "))))
    elif shape.tag == "ellipse":
        x, y, radius_x, radius_y = (number(shape.attrib[key]) for key in ("cx", "cy", "rx", "ry"))
        picture.add(label, ellipse(x, y, radius_x, radius_y, degrees))
    elif shape.tag != "tag":
        picture.left_out.add(_CVAT_LEFT_OUT.get(shape.tag, shape.tag))
    if shape.find("attribute") is not None:
        picture.notes.add("the shapes' attributes are left out")
