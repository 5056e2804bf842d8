# Questions about videos: up to 64 frames of 192 tokens a pair, so about 6,500 tokens a clip.
model:
  name_or_path: Qwen/Qwen3-VL-4B-Instruct
  lora: {r: 16, alpha: 32}
data:
  train: train.jsonl
  global_batch_size: 32
  media_group_size: 4  # questions about one clip share its tokens
  video_fps: 2
  video_max_frames: 64
  video_max_pixels: 196608
trainer:
  default_root_dir: runs/video-4b
  max_epochs: 2
  gradient_clip_val: 1.0
