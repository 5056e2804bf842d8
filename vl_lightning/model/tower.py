"""Vision features for a pack: from the cache, or from one call of the tower for all its images and videos."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import torch
import xxhash
from torch import Tensor

from vl_lightning.batching.feature_cache import FeatureCache
from vl_lightning.data.frontend import Frontend
from vl_lightning.families.backbone import Backbone
from vl_lightning.files import digest
from vl_lightning.pack import PASSING, Grid, Pack, normalize, upload


class Tower:
    """With `sharded` weights, every rank must call the tower for every pack, whatever its own pack holds."""

    def __init__(self, backbone: Backbone, frontend: Frontend, sharded: bool) -> None:
        self.backbone = backbone
        self.frontend = frontend
        self.sharded = sharded
        trained = {part for parameter, part in backbone.parameter_parts().items() if parameter.requires_grad}
        self.is_frozen = "vision" not in trained
        self.mergers_train = "merger" in trained
        self._in_fp32 = False

    def use_fp32(self) -> None:
        """For fp16, in which the late blocks of some published towers overflow."""
        self._in_fp32 = True
        for parameter, part in self.backbone.parameter_parts().items():
            if part in ("vision", "merger"):
                parameter.data = parameter.data.float()

    def __call__(self, pack: Pack, cache: FeatureCache | None, keep: bool = False) -> Tensor | None:
        """(levels, tokens of pack.media, hidden). With `keep`, the pack gets the features in place of its pixels."""
        merged = not (self.is_frozen and self.mergers_train)  # otherwise the mergers' inputs are cached
        device = pack.input_ids.device
        features = {item.key: item.features for item in pack.media if item.features is not None}
        decoded = [item for item in pack.media if item.features is None]
        sizes = [math.prod(item.grid) for item in decoded]
        missing = []
        pixels = []
        for item, patches in zip(decoded, () if pack.pixels is None else pack.pixels.split(sizes), strict=True):
            found = cache.get(item.key) if cache else None  # workers run ahead, so a miss there may be a hit by now
            if found is None:
                missing.append(item)
                pixels.append(patches)
            else:
                features[item.key] = upload(found, device)
        blank = []
        if missing:
            fresh = self._run(normalize(torch.cat(pixels), pack.pixel_stats), [item.grid for item in missing], merged)
            keys = [item.key for item in missing]
            tokens = [item.tokens for item in missing]
            features |= zip(keys, fresh.split(tokens, dim=1), strict=True)
            lasting = [key for key in keys if not key.startswith(PASSING)]
            if cache and lasting and not cache.is_full:
                on_host = dict(zip(keys, fresh.cpu().split(tokens, dim=1), strict=True))
                for key in lasting:
                    cache.put(key, on_host[key])
        elif self.sharded or not features and (self.mergers_train or not self.is_frozen):
            # One blank token, which no position reads, keeps the calls and the gradients of all ranks alike.
            side = self.frontend.merge
            patches = torch.zeros(side * side, self.frontend.patch_values, device=device)
            blank.append(self._run(patches, [(1, side, side)], merged))
        if keep:
            pack.pixels = None
            for item in pack.media:
                item.features = features[item.key]
        if not features and not blank:
            return None
        joined = torch.cat([*(features[item.key] for item in pack.media), *blank], dim=1)
        with self._precision(device):
            return joined if merged else self.backbone.merge(joined)

    def fingerprint(self, gather: Callable[[Tensor], Tensor]) -> str:
        """Of the config and weights that make the cached features."""
        cached_parts = ["vision"] if self.mergers_train else ["vision", "merger"]
        weights = xxhash.xxh3_128()
        for parameter, part in self.backbone.parameter_parts().items():
            if part in cached_parts:
                weights.update(gather(parameter).cpu().flatten().view(torch.uint8).numpy().data)
        config = {key: value for key, value in self.backbone.tower.config.to_dict().items() if not key.startswith("_")}
        return digest(weights.hexdigest(), config, self.frontend.merge, cached_parts)

    def _run(self, patches: Tensor, grids: list[Grid], merged: bool) -> Tensor:
        learns = not self.is_frozen or self.mergers_train and merged
        with torch.set_grad_enabled(torch.is_grad_enabled() and learns), self._precision(patches.device):
            return self.backbone.features(patches, grids, merged)

    def _precision(self, device: torch.device) -> AbstractContextManager[object]:
        return torch.autocast(device.type, enabled=False) if self._in_fp32 else nullcontext()
