# LoRA on one GPU. For Qwen3-VL-4B or -8B, change the name; nothing else depends on the size.
model:
  name_or_path: Qwen/Qwen3-VL-2B-Instruct
  lora: {r: 16, alpha: 32}
  optimizer: {lr: 1.0e-4}
data:
  train: train.jsonl
  val_fraction: 0.02
  global_batch_size: 32
  max_pixels: 1048576  # 1,024 tokens an image
trainer:
  default_root_dir: runs/lora-2b
  max_epochs: 2
  gradient_clip_val: 1.0
