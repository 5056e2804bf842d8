# KTO with LoRA on one GPU, on answers that each have a `label` of true or false.
# To go on from supervised tuning, give its adapter as the name, and remove `lora`.
model:
  name_or_path: Qwen/Qwen3-VL-2B-Instruct
  lora: {r: 16, alpha: 32}
  objective: {class_path: KTO, init_args: {beta: 0.1}}
  optimizer: {lr: 1.0e-5}
data:
  train: thumbs.jsonl
  val_fraction: 0.02
  global_batch_size: 32
  max_pixels: 1048576
trainer:
  default_root_dir: runs/kto-2b
  max_epochs: 2
  gradient_clip_val: 1.0
