# GRPO on temporal grounding in Charades-STA, rewarded by the overlap of time spans.
model:
  name_or_path: Qwen/Qwen3-VL-2B-Instruct
  lora: {r: 16, alpha: 32}
  objective: {class_path: GRPO, init_args: {rewards: [miou], generations: 8, max_new_tokens: 48}}
  optimizer: {lr: 1.0e-5}
  scheduler: {name: constant, warmup: 0.03}
  generation: {max_new_tokens: 48}
  metrics: [r1@0.5, r1@0.7, miou]
data:
  train: {path: charades_sta_train.txt, media_root: Charades_v1_480}
  test: {path: charades_sta_test.txt, media_root: Charades_v1_480}
  val_fraction: 0.02
  global_batch_size: 16
  video_fps: 1
  video_max_frames: 150
  video_max_pixels: 65536  # 64 tokens for each pair of frames
trainer:
  default_root_dir: runs/grpo-grounding-2b
  max_epochs: 1
  gradient_clip_val: 1.0
checkpoint: {every_n_steps: 50}
