# QLoRA: the language model in 4 bits, for a small GPU. Needs the bitsandbytes extra.
model:
  name_or_path: Qwen/Qwen3-VL-8B-Instruct
  quantization: nf4
  lora: {r: 16, alpha: 32}
  optimizer: {name: adamw_8bit, lr: 2.0e-4}
data:
  train: train.jsonl
  global_batch_size: 32
  max_pack_tokens: 4096
  max_pixels: 589824  # 576 tokens an image
trainer:
  default_root_dir: runs/qlora-8b
  max_epochs: 1
  gradient_clip_val: 1.0
