# Full fine-tuning. The result in adapter/ is an ordinary transformers folder.
model:
  name_or_path: Qwen/Qwen3-VL-2B-Instruct
  lora: null
  optimizer: {lr: 1.0e-5, vision_lr: 2.0e-6, weight_decay: 0.1}
data:
  train: train.jsonl
  global_batch_size: 128
  max_pixels: 1048576
trainer:
  default_root_dir: runs/full-2b
  strategy: fsdp
  max_epochs: 1
  gradient_clip_val: 1.0
checkpoint: {keep: 2}
