"""Images and videos: a cheap probe for the index, and decoding for the loader."""

from vl_lightning.data.media.images import load_image, probe_image
from vl_lightning.data.media.video_info import VideoInfo
from vl_lightning.data.media.videos import load_frames, probe_video

__all__ = ["VideoInfo", "load_frames", "load_image", "probe_image", "probe_video"]
