# A small model that guesses colours learns to see them, from pairs of answers. It needs no download and no GPU.
model:
  name_or_path: demo:guesser
  objective: {class_path: DPO, init_args: {beta: 0.5, sft_weight: 0.2}}
  train: [merger]
  optimizer: {lr: 5.0e-4}
  generation: {max_new_tokens: 8}
  metrics: [exact_match]
  score_untuned: true
data:
  train: demo:colours/train_pairs.jsonl
  val: demo:colours/val_pairs.jsonl
  global_batch_size: 16
trainer:
  default_root_dir: runs/demo-dpo
  devices: 1
  max_steps: 64
  val_check_interval: 16
  gradient_clip_val: 1.0
