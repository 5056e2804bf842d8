# A mixture of experts, with LoRA on attention and on the experts. For Qwen3-VL-235B-A22B, change the name.
model:
  name_or_path: Qwen/Qwen3-VL-30B-A3B-Instruct
  lora: {r: 8, alpha: 16, experts: true}
  router_loss_weight: 0.001
data:
  train: train.jsonl
  global_batch_size: 128
  max_pixels: 1048576
trainer:
  default_root_dir: runs/moe-30b
  strategy: deepspeed_stage_3
  max_epochs: 1
  gradient_clip_val: 1.0
