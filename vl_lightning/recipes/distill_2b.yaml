# A tuned Qwen3-VL-8B teaches the 2B model on the 2B's own samples, on one GPU. The rows need no answers.
# To learn on the data's answers, which is faster, remove on_policy and max_new_tokens.
model:
  name_or_path: Qwen/Qwen3-VL-2B-Instruct
  lora: {r: 32, alpha: 64}
  objective:
    class_path: Distill
    init_args: {teacher: runs/lora-8b, beta: 0.5, on_policy: true, max_new_tokens: 256}
  optimizer: {lr: 1.0e-4}
data:
  train: train.jsonl
  val_fraction: 0.02
  global_batch_size: 32
  max_pixels: 1048576
trainer:
  default_root_dir: runs/distill-2b
  max_epochs: 2
  gradient_clip_val: 1.0
