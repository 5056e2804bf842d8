# An agent that clicks on screenshots. It may zoom in on small controls, and is rewarded for a click within the target.
model:
  name_or_path: Qwen/Qwen3-VL-2B-Instruct
  lora: {r: 16, alpha: 32}
  objective:
    class_path: GRPO
    init_args: {rewards: [point_in_box], tools: [zoom], max_turns: 3, generations: 8, max_new_tokens: 128}
  optimizer: {lr: 1.0e-5}
  scheduler: {name: constant, warmup: 0.03}
  metrics: [point_in_box]
data:
  # {"image": "screen.png", "question": "Open settings", "answer": "<bbox>", "objects": {"bbox": [[x1, y1, x2, y2]]}}
  train: clicks.jsonl
  system: >-
    Say where to click. Zoom in if the target is small. Then answer {"point_2d": [x, y]}, in the coordinates of the
    whole screenshot.
  val_fraction: 0.02
  global_batch_size: 16
  max_pixels: 1048576
  max_length: 4096
trainer:
  default_root_dir: runs/agent-clicks-2b
  max_epochs: 1
  gradient_clip_val: 1.0
checkpoint: {every_n_steps: 50}
