# A small model that guesses colours learns to see them, by reward alone. It needs no download and no GPU.
model:
  name_or_path: demo:guesser
  objective: {class_path: GRPO, init_args: {rewards: [exact_match], generations: 8, max_new_tokens: 8}}
  train: [merger]
  optimizer: {lr: 3.0e-4}
  generation: {max_new_tokens: 8}
  metrics: [exact_match]
  score_untuned: true
data:
  train: demo:colours/train.jsonl
  val: demo:colours/val.jsonl
  global_batch_size: 16
trainer:
  default_root_dir: runs/demo-grpo
  devices: 1
  max_steps: 96
  val_check_interval: 16
  gradient_clip_val: 1.0
