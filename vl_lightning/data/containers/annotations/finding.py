"""Finding the image that an annotation names, often by its path on another computer or by a server's address."""

import os
import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from urllib.parse import unquote

_SERVED = re.compile(r"[a-z][a-z0-9+]+://|/data/(?:upload|local-files)", re.IGNORECASE)
_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}(?:-|__)")
_IMAGE_FOLDERS = ("images", "JPEGImages", "Images", "imgs", "img")
_MOST_PARTS = 6


def spellings_of(name: str) -> list[str]:
    """The whole path, then ever shorter ends of it, then its name before Label Studio uploaded it."""
    path = name
    if _SERVED.match(name):
        address, _, query = name.partition("?")
        local_file = re.match("d=([^&]*)", query)
        path = unquote(f"/{local_file[1]}" if local_file else address.removeprefix("file://"))
    path = path.replace("\\", "/")
    parts = [part for part in path.split("/") if part not in ("", ".", "..")][-_MOST_PARTS:]
    ends = ["/".join(parts[start:]) for start in range(len(parts))]
    last = [spelling for part in parts[-1:] for spelling in (unquote(part), _UPLOAD_PREFIX.sub("", unquote(part)))]
    return list(dict.fromkeys([path, *ends, *last]))


def distinct_spellings(names: Iterable[str | None]) -> dict[str, list[str]]:
    """For each name, the spellings that no other has: cam1/a.jpg and cam2/a.jpg are not both a.jpg."""
    spelled = {name: spellings_of(name) for name in names if name and not name.startswith("data:")}
    paths = {spellings[0]: spellings for spellings in spelled.values()}
    uses = Counter(spelling for spellings in paths.values() for spelling in spellings)
    return {name: [whole, *(end for end in ends if uses[end] == 1)] for name, (whole, *ends) in spelled.items()}


class ImageFinder:
    def __init__(self, folder: Path, annotations: Path, media_root: str | None) -> None:
        # As published, annotations/instances_train2017.json goes with train2017/ or images/train2017/.
        subset = annotations.name.partition(".")[0].rpartition("_")[2]
        is_apart = folder.name.lower() in ("annotations", "annotation", "labels", "ann")
        roots = []
        for base in (folder.parent, folder) if is_apart else (folder,):
            holders = [base / name for name in _IMAGE_FOLDERS]
            of_subset = [holder / subset for holder in (base, *holders)]
            roots += [*of_subset, base, *holders] if is_apart else [base, *holders, *of_subset]
        if media_root:
            given = Path(media_root).expanduser()
            roots = [given if given.is_dir() else folder / given]
        self._roots = [os.path.abspath(root) for root in roots if root.is_dir()]

    def find(self, spellings: Iterable[str]) -> str | None:
        paths = (os.path.join(root, spelling) for spelling in spellings for root in self._roots)
        return next(filter(os.path.isfile, paths), None)
