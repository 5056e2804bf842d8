"""Images, documents and videos: a cheap probe for the index, and decoding for the loader."""

from vl_lightning.data.media.clips import clip_of
from vl_lightning.data.media.documents import with_pages
from vl_lightning.data.media.images import load_image, probe_image
from vl_lightning.data.media.video_info import VideoInfo
from vl_lightning.data.media.videos import load_frames, probe_video

__all__ = ["VideoInfo", "clip_of", "load_frames", "load_image", "probe_image", "probe_video", "with_pages"]
