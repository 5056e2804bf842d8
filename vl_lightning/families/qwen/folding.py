"""A prompt as it was before the processor expanded its placeholders."""

from typing import Any

from transformers import PreTrainedTokenizerBase

from vl_lightning.data.frontend import Folded
from vl_lightning.data.limits import MAX_PIXELS
from vl_lightning.data.sample import Media
from vl_lightning.errors import RowError

_TICKS = 10  # in a second: a time stamp has one decimal
_MOST_FRAMES = 1 << 16  # from Qwen3 on, `size` bounds a whole video


def stamp(time: float) -> str:
    return f"<{time:.1f} seconds>"


def unchanged_pictures(cell: int) -> dict[str, Any]:
    """`cell` is the side of a token in pixels. The limits are those that no picture of ours is outside of."""
    size = {"shortest_edge": cell**2, "longest_edge": MAX_PIXELS * _MOST_FRAMES}
    return {"do_resize": False, "do_sample_frames": False, "size": size}


def stamped_timing(video: Media, frames_per_step: int) -> dict[str, Any]:
    """A frame's time is its index over `fps`, and a step's the mean of its frames'."""
    ticks = [round(round(time, 1) * _TICKS) for time in video.times]
    indices = [tick for tick in ticks for _ in range(frames_per_step)]
    return {"fps": _TICKS, "frames_indices": indices, "total_num_frames": max(max(ticks) + 1, len(indices))}


def set_timing(folded: Folded, timing: dict[str, Any]) -> None:
    if folded.video and folded.video != timing:
        raise RowError(
            "videos with different times",
            "vLLM takes one set of frame times for all videos of a prompt, and those of this row differ",
            "Give them the same `video_start`, `video_end` and frames, or remove the row.",
        )
    folded.video = timing


def split_stamp(ids: list[int], time: float, tokenizer: PreTrainedTokenizerBase) -> tuple[list[int], list[int]]:
    """Ids that end with a time stamp -> those before it, and the stamp's.

    vLLM tokenizes a stamp alone. So where its "<" has merged with the sign before it, as in " <", the two are parted.
    """
    alone = tokenizer.encode(stamp(time), add_special_tokens=False)
    before = ids[: -len(alone)]
    opening = ids[-len(alone)]
    if opening != alone[0]:
        signs = tokenizer.convert_ids_to_tokens(opening).removesuffix("<")
        before += [token.id for token in tokenizer.backend_tokenizer.model.tokenize(signs)]
    return before, alone
