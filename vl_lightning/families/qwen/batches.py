"""Padded batches that were saved with torch.save, taken apart into rows."""

import math
import warnings
import zipfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, TypeGuard

import numpy as np
import torch
import xxhash
from torch import Tensor

from vl_lightning.data.frontend import Frontend
from vl_lightning.data.presets.checks import bad_preset, checked
from vl_lightning.data.sample import Media, Sample
from vl_lightning.errors import RowError, UserError, require
from vl_lightning.files import digest, file_stamp

_KEYS = {False: ("pixel_values", "image_grid_thw"), True: ("pixel_values_videos", "video_grid_thw")}
_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.uint32, torch.bool)
_MOST_REPEATED = 1 << 22


class BatchPreset:
    def __init__(self, path: Path, frontend: Frontend) -> None:
        self.frontend = frontend
        self.fingerprint = digest(path.resolve(), file_stamp(str(path)), frontend)
        self._rows: list[tuple[str, Sample | RowError]] = []
        for where, batch in _batches(path):
            try:
                rows = enumerate(self._split(batch), 1)
                self._rows += [(f"{where} row {number}", sample) for number, sample in rows]
            except RowError as error:  # once one row's patches are off, so are those of the rows after it
                self._rows += [(f"{where} row {number + 1}", error) for number in range(_row_count(batch))]

    def __len__(self) -> int:
        return len(self._rows)

    def where(self, number: int) -> str:
        return self._rows[number][0]

    def sample(self, number: int) -> Sample:
        sample = self._rows[number][1]
        if isinstance(sample, RowError):
            raise sample
        return checked(sample, self.frontend)

    def _split(self, batch: dict[str, Any]) -> list[Sample]:
        input_ids = _integers(batch, "input_ids")
        if not input_ids.numel():
            raise bad_preset("input_ids is empty")
        columns = {"input_ids": input_ids, "attention_mask": torch.ones_like(input_ids)}
        for name in ("labels", "attention_mask", "mm_token_type_ids"):
            if name == "labels" or batch.get(name) is not None:
                columns[name] = _integers(batch, name)
                if columns[name].shape != input_ids.shape:
                    raise bad_preset(f"{name} has shape {list(columns[name].shape)}, input_ids {list(input_ids.shape)}")
        kept = columns["attention_mask"] == 1
        if columns["attention_mask"][~kept].any() or batch.get("cu_seq_lens_q") is not None:
            raise bad_preset("its rows are packed already; give padded rows, with an attention_mask of 0 and 1")
        types = (input_ids == self.frontend.image_id) + 2 * (input_ids == self.frontend.video_id)
        if not torch.equal(columns.get("mm_token_type_ids", types)[kept], types[kept]):
            raise bad_preset("mm_token_type_ids does not mark this model's image and video tokens")
        queues = {is_video: self._media(batch, is_video) for is_video in _KEYS}
        samples: list[Sample] = []
        for ids, labels, mask in zip(input_ids, columns["labels"], kept, strict=True):
            sample = Sample(ids[mask].numpy(), labels[mask].numpy(), [])
            placeholders = sample.input_ids[self.frontend.media_positions(sample.input_ids)]
            while len(placeholders):
                queue = queues[bool(placeholders[0] == self.frontend.video_id)]
                if not queue or not 0 < self.frontend.tokens(queue[0].grid) <= len(placeholders):
                    raise bad_preset(f"the placeholders of the batch's row {len(samples) + 1} do not match its grids")
                sample.media.append(queue.pop(0))
                placeholders = placeholders[self.frontend.tokens(sample.media[-1].grid) :]
            samples.append(sample)
        if any(queues.values()):
            raise bad_preset("the batch has more grids than placeholders")
        return samples

    def _media(self, batch: dict[str, Any], is_video: bool) -> list[Media]:
        pixels_name, grids_name = _KEYS[is_video]
        if batch.get(pixels_name) is None and batch.get(grids_name) is None:
            return []
        flat = _integers(batch, grids_name).flatten().tolist()
        pixels = batch.get(pixels_name)
        if len(flat) % 3 or min(flat, default=1) < 1:
            raise bad_preset(f"{grids_name} is not a list of positive (t, h, w)")
        grids = list(zip(flat[::3], flat[1::3], flat[2::3], strict=True))
        sizes = [math.prod(grid) for grid in grids]
        shape = (sum(sizes), self.frontend.patch_values)
        if not (_is_plain(pixels) and pixels.dtype in _FLOATS and pixels.numel() == math.prod(shape)):
            raise bad_preset(f"{grids_name} needs {pixels_name} to be floats of shape {list(shape)}")
        seconds = batch.get("second_per_grid_ts") if is_video else None
        try:
            steps = [1.0] * len(grids) if seconds is None else [float(value) for value in seconds[: len(grids) + 1]]
            np.reshape(steps, len(grids))
        except (RuntimeError, TypeError, ValueError, LookupError, OverflowError) as error:
            raise bad_preset("second_per_grid_ts needs one number for each video") from error
        media = []
        for grid, patches, step in zip(grids, pixels.detach().reshape(shape).split(sizes), steps, strict=True):
            # By content, so that rows which repeat an image share it, and land on one side of a validation split.
            content = xxhash.xxh3_128_hexdigest(patches.contiguous().view(torch.uint8).numpy().data)
            name = digest(content, patches.dtype, is_video, grid, step)
            media.append(Media(name, name, is_video, grid, partial(Tensor.float, patches), None, seconds_per_step=step))
        return media


def _batches(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    shape = "It should hold a list of dicts, or of per-rank lists of dicts, with input_ids and labels."
    try:
        with warnings.catch_warnings(action="ignore"):
            entries = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except Exception as error:  # the unpickler raises whatever the bytes lead it to
        raise UserError(f"{path} is damaged or holds more than tensors, lists and dicts. {shape}") from error
    require(isinstance(entries, list | tuple) and entries, f"{path} holds no list of batches. {shape}")
    for number, entry in enumerate(entries, 1):
        per_rank = isinstance(entry, list | tuple)
        for rank, batch in enumerate(entry if per_rank else [entry]):
            where = f"{path} batch {number} rank {rank}" if per_rank else f"{path} batch {number}"
            require(isinstance(batch, dict), f"{where} is a {type(batch).__name__}. {shape}")
            yield where, batch


def _integers(batch: dict[str, Any], name: str) -> Tensor:
    """(rows, n) int64."""
    value = batch.get(name)
    if not _is_plain(value) or value.dtype not in _INTEGERS + _FLOATS or value.ndim not in (1, 2):
        raise bad_preset(f"{name} is missing or is no tensor of one or two dimensions")
    return torch.atleast_2d(value.detach()).long()


def _is_plain(value: Any) -> TypeGuard[Tensor]:
    """Dense and with data. A few stored bytes can stand for an expanded tensor of any size."""
    if not isinstance(value, Tensor) or value.layout != torch.strided or value.is_nested or value.is_meta:
        return False
    return math.prod(max(size, 1) for size in value.shape) <= max(value.untyped_storage().nbytes(), _MOST_REPEATED)


def _row_count(batch: dict[str, Any]) -> int:
    ids = batch.get("input_ids")
    return len(ids) if _is_plain(ids) and ids.ndim == 2 and ids.numel() else 1
