"""The safetensors preset: all rows end to end, and each image or video once."""

import json
import math
from collections.abc import Iterable
from functools import partial
from pathlib import Path

import numpy as np
import torch
import xxhash
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from vl_lightning.data.frontend import Frontend
from vl_lightning.data.presets.checks import bad_preset, checked
from vl_lightning.data.sample import Media, Sample
from vl_lightning.errors import UserError, require
from vl_lightning.files import atomic_file, digest, file_stamp
from vl_lightning.pack import normalize

FORMAT_VERSION = 1
_TABLES = dict.fromkeys(("input_ids", "labels", "row_lengths", "row_media", "row_media_counts", "media"), torch.int64)
_TABLES |= {"weights": torch.float32, "seconds_per_step": torch.float64}


def write_preset(samples: Iterable[Sample], path: Path, frontend: Frontend) -> int:
    """Returns the number of rows. Pixels pass through a scratch file, so they need not fit in memory."""
    media: dict[str, tuple[int, Media]] = {}
    ids = []
    labels = []
    weights = []
    row_media = []
    for sample in samples:
        ids.append(sample.input_ids)
        labels.append(sample.labels)
        weights.append(np.ones(len(sample.labels), np.float32) if sample.weights is None else sample.weights)
        row_media.append(np.array([media.setdefault(item.key, (len(media), item))[0] for item in sample.media], int))
    items = [item for _, item in media.values()]
    kinds = {item.stats for item in items}
    stats = kinds.pop() if len(kinds) == 1 else None
    tensors = {
        "input_ids": torch.from_numpy(np.concatenate(ids)),
        "labels": torch.from_numpy(np.concatenate(labels)),
        "weights": torch.from_numpy(np.concatenate(weights)),
        "row_lengths": torch.tensor([len(row) for row in ids]),
        "row_media": torch.from_numpy(np.concatenate(row_media)),
        "row_media_counts": torch.tensor([len(row) for row in row_media]),
        "media": torch.tensor([[item.is_video, *item.grid] for item in items], dtype=torch.long).reshape(-1, 4),
        "seconds_per_step": torch.tensor([item.seconds_per_step for item in items], dtype=torch.float64),
    }
    with atomic_file(path) as draft:
        scratch = draft.with_suffix(".pixels")
        try:
            with scratch.open("wb") as file:
                for item in items:
                    file.write((item.load() if stats else normalize(item.load(), item.stats)).numpy().tobytes())
            size = sum(math.prod(item.grid) for item in items) * frontend.patch_values
            pixels = torch.from_file(str(scratch), size=size, dtype=torch.uint8 if stats else torch.float32)
            metadata = {"vl_lightning_preset": str(FORMAT_VERSION), "pixel_stats": json.dumps(stats)}
            save_file(tensors | {"pixels": pixels.view(-1, frontend.patch_values)}, draft, metadata)
        except SafetensorError as error:
            raise OSError(str(error)) from error
        finally:
            scratch.unlink(missing_ok=True)
    return len(ids)


class StoredPreset:
    def __init__(self, path: Path, frontend: Frontend) -> None:
        self.path = path
        self.frontend = frontend
        self.fingerprint = digest(path.resolve(), file_stamp(str(path)), frontend)
        try:
            self._open()
        except UserError:
            raise
        except (
            SafetensorError,
            OSError,
            KeyError,
            ValueError,
            TypeError,
            RuntimeError,
            IndexError,
            OverflowError,
        ) as error:
            raise UserError(f"{path} is damaged ({error!r}). Write it again with `vl-lightning preset`.") from error

    def _open(self) -> None:
        with safe_open(self.path, "pt") as file:
            metadata = file.metadata() or {}
        require("vl_lightning_preset" in metadata, f"{self.path} is not a preset. `vl-lightning preset` writes one.")
        version = int(metadata["vl_lightning_preset"])
        require(
            version <= FORMAT_VERSION, f"{self.path} has format version {version}, newer than this release. Upgrade."
        )
        stats = json.loads(metadata["pixel_stats"])
        self._stats = (tuple(map(float, stats[0])), tuple(map(float, stats[1]))) if stats else None
        tensors = load_file(self.path)  # memory-mapped
        for name, dtype in (_TABLES | {"pixels": torch.uint8 if stats else torch.float32}).items():
            if tensors[name].dtype != dtype or tensors[name].ndim != 1 + (name in ("media", "pixels")):
                raise ValueError(f"{name} has the wrong type or shape")
        if self._stats and not (np.shape(self._stats) == (2, 3) and np.isfinite(stats).all() and min(stats[1]) > 0):
            raise ValueError("pixel_stats is not three means and three deviations")
        self._pixels = tensors["pixels"]
        require(
            self._pixels.shape[1] == self.frontend.patch_values,
            f"{self.path} was made for a model with another patch size. Write it again for this model.",
        )
        self._ids, self._labels, self._weights, self._row_media, self._media, self._seconds = (
            tensors[name].numpy()
            for name in ("input_ids", "labels", "weights", "row_media", "media", "seconds_per_step")
        )
        self._token_bounds = _bounds(tensors["row_lengths"].numpy(), len(self._ids))
        self._media_bounds = _bounds(tensors["row_media_counts"].numpy(), len(self._row_media))
        self._patch_bounds = _bounds(self._media[:, 1:].prod(axis=1), len(self._pixels))
        shapes = (self._media_bounds.shape, self._labels.shape, self._weights.shape, self._media.shape)
        if shapes != (self._token_bounds.shape, self._ids.shape, self._ids.shape, (len(self._seconds), 4)):
            raise ValueError("its tables differ in length")

    def __len__(self) -> int:
        return len(self._token_bounds) - 1

    def where(self, number: int) -> str:
        return f"{self.path} row {number + 1}"

    def sample(self, number: int) -> Sample:
        tokens = slice(*self._token_bounds[number : number + 2])
        media = [self._item(item) for item in self._row_media[slice(*self._media_bounds[number : number + 2])]]
        return checked(Sample(self._ids[tokens], self._labels[tokens], media, self._weights[tokens]), self.frontend)

    def _item(self, number: int) -> Media:
        if not 0 <= number < len(self._media):
            raise bad_preset(f"it names media {number}, which the file lacks")
        is_video, steps, height, width = self._media[number].tolist()
        patches = self._pixels[slice(*self._patch_bounds[number : number + 2])]
        content = xxhash.xxh3_128_hexdigest(patches.numpy().data)
        key = f"{self.fingerprint}|{number}"
        seconds = float(self._seconds[number])
        grid = (steps, height, width)
        load = partial(Tensor.clone, patches)
        return Media(key, key, bool(is_video), grid, load, self._stats, seconds_per_step=seconds, content=content)


def _bounds(lengths: np.ndarray, total: int) -> np.ndarray:
    if (lengths < 0).any() or (lengths > total).any() or lengths.sum() != total:
        raise ValueError("its lengths do not add up")
    return np.concatenate([[0], lengths.cumsum()]).astype(int)
