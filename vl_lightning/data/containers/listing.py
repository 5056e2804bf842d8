"""The files in a folder, and which of them describes which image."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from vl_lightning.data.media.kinds import kind_of

IMAGE_FOLDER = re.compile(r"(?:jpeg|png)?(?:images?|imgs?)_?\d*", re.IGNORECASE)
_ABOUT = r"(?:readme|licen[sc]e|notice|citation)(?:(?:\.\w+)?\.(?:txt|rst|html|cff|bib))?|readme\.pdf|.*\.md"
_NO_DATA = re.compile(rf"{_ABOUT}|thumbs\.db|desktop\.ini|\..*|~\$.*", re.IGNORECASE)


def is_no_data(name: str) -> bool:
    """Whether it describes the dataset, or is a program's own."""
    return bool(_NO_DATA.fullmatch(name))


def is_picture(path: Path) -> bool:
    """What an annotation tool draws on."""
    return kind_of(path.name) == "image" and path.suffix.lower() != ".pdf"


def is_media(name: str) -> bool:
    return kind_of(name) in ("image", "video")


def absolute(path: Path) -> Path:
    """Without "..", so that paths can be compared."""
    return path.resolve() if ".." in path.parts else path.absolute()


def visible_files(folder: Path) -> list[Path]:
    """Also through links to folders, but for those that lead back up. A folder that cannot be read is an error."""
    files = []

    def fail(error: OSError) -> None:
        raise error

    for parent, folders, names in os.walk(folder, onerror=fail, followlinks=True):
        folders[:] = [name for name in folders if not name.startswith((".", "__MACOSX")) and not _loops(parent, name)]
        files += [Path(parent, name) for name in names if not is_no_data(name)]
    return sorted(files)


def _loops(parent: str, name: str) -> bool:
    link = Path(parent, name).absolute()
    return link.is_symlink() and any(above.resolve().is_relative_to(link.resolve()) for above in link.parents)


class Partners:
    """Finds the media that a file is named after: a.txt or a.jpg.txt for a.jpg.

    They lie beside it. Where its folder has no media, their paths differ by one folder, as labels/ from images/.
    """

    def __init__(self, media: Iterable[Path]) -> None:
        self._by_folder: dict[Path, dict[str, list[Path]]] = defaultdict(dict)
        for file in media:
            by_name = self._by_folder[file.parent]
            by_name.setdefault(file.stem, []).append(file)
            by_name.setdefault(file.name, []).append(file)
        self._folders_like: dict[tuple[str, ...], list[Path]] = defaultdict(list)
        for folder in self._by_folder:
            for key in _less_one_part(folder):
                self._folders_like[key].append(folder)
        self._near: dict[Path, list[Path]] = {folder: [folder] for folder in self._by_folder}

    def of(self, file: Path) -> list[Path]:
        if file.parent not in self._near:
            keys = _less_one_part(file.parent)
            self._near[file.parent] = sorted({folder for key in keys for folder in self._folders_like.get(key, ())})
        found = [media for folder in self._near[file.parent] for media in self._by_folder[folder].get(file.stem, ())]
        # Masks have their images' names too.
        return [media for media in found if any(map(IMAGE_FOLDER.fullmatch, media.parent.parts[-2:]))] or found


def _less_one_part(folder: Path) -> Iterator[tuple[str, ...]]:
    yield folder.parts
    for place in range(len(folder.parts)):
        yield folder.parts[:place] + folder.parts[place + 1 :]
