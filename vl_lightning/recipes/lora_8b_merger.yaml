# LoRA on the language model, with the mergers trained in full: for images unlike those of pre-training.
model:
  name_or_path: Qwen/Qwen3-VL-8B-Instruct
  lora: {r: 32, alpha: 64}
  train: [merger]
  optimizer: {lr: 1.0e-4, merger_lr: 1.0e-5}
  metrics: [exact_match]
  score_untuned: true
data:
  train: train.jsonl
  val_fraction: 0.02
  global_batch_size: 64
  max_pixels: 1048576
trainer:
  default_root_dir: runs/lora-8b
  max_epochs: 2
  gradient_clip_val: 1.0
checkpoint: {monitor: val/exact_match, use_best: true}
