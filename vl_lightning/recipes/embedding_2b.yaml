# Qwen3-VL-Embedding with LoRA on one GPU, on rows such as {"query": "...", "positive": {"image": "page.png"}}.
# Every document of a step is a negative for its other queries. A larger step takes no more activation memory.
model:
  name_or_path: Qwen/Qwen3-VL-Embedding-2B
  lora: {r: 16, alpha: 32}
  objective: {class_path: Contrastive, init_args: {temperature: 0.05, margin: 0.1}}
  optimizer: {lr: 5.0e-5}
  score_untuned: true
data:
  train: matches.jsonl
  system: Find the page that answers the question.
  val_fraction: 0.05
  global_batch_size: 64
  max_pixels: 1048576
checkpoint:
  monitor: val/ndcg@10
trainer:
  default_root_dir: runs/embedding-2b
  max_epochs: 2
  gradient_clip_val: 1.0
