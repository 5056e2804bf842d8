# GRPO on boxes, rewarded by their overlap with the true ones. It takes any data with boxes, such as a COCO file.
model:
  name_or_path: Qwen/Qwen3-VL-2B-Instruct
  lora: {r: 16, alpha: 32}
  objective:
    class_path: GRPO
    init_args: {rewards: [box_iou, box_f1], reward_weights: [1.0, 0.5], generations: 8, max_new_tokens: 256}
  optimizer: {lr: 1.0e-5}
  scheduler: {name: constant, warmup: 0.03}
  metrics: [box_f1]
data:
  train: boxes.jsonl
  val_fraction: 0.02
  global_batch_size: 16
  max_pixels: 1048576
trainer:
  default_root_dir: runs/grpo-boxes-2b
  max_epochs: 1
  gradient_clip_val: 1.0
checkpoint: {every_n_steps: 50}
