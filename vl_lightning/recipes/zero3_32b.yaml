# ZeRO-3 on many nodes. Submit it with: sbatch multi_node.sbatch --config zero3_32b
# Devices and nodes come from the allocation. Needs the deepspeed extra.
model:
  name_or_path: Qwen/Qwen3-VL-32B-Instruct
  lora: {r: 32, alpha: 64}
data:
  train: train.jsonl
  global_batch_size: 256
  max_pixels: 1048576
trainer:
  default_root_dir: runs/zero3-32b
  strategy: deepspeed_stage_3
  max_epochs: 1
  gradient_clip_val: 1.0
checkpoint: {every_n_steps: null, every_n_minutes: 30}
