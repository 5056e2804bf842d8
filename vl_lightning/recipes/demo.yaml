# A small Qwen3-VL with random weights learns to name coloured shapes. It needs no download and no GPU.
model:
  name_or_path: demo:model
  lora: {r: 16, alpha: 32, parts: [language, vision]}
  train: [merger, embeddings]
  optimizer: {lr: 2.0e-3}
  generation: {max_new_tokens: 16}
  metrics: [exact_match]
  score_untuned: true
data:
  train: demo:shapes/train.jsonl
  val: demo:shapes/val.jsonl
  global_batch_size: 32
trainer:
  default_root_dir: runs/demo
  devices: 1
  max_steps: 192
  val_check_interval: 32
  gradient_clip_val: 1.0
checkpoint: {every_n_steps: 32}
