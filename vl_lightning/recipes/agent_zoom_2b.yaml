# An agent that answers questions about pages. It sees each page small, and may zoom into the full-size scan.
model:
  name_or_path: Qwen/Qwen3-VL-2B-Instruct
  lora: {r: 16, alpha: 32}
  objective:
    class_path: GRPO
    init_args: {rewards: [anls], tools: [zoom], max_turns: 4, generations: 8, max_new_tokens: 192}
  optimizer: {lr: 1.0e-5}
  scheduler: {name: constant, warmup: 0.03}
  metrics: [anls]
data:
  train: pages.jsonl  # {"image": "scan.png", "question": "...", "answers": ["..."]}
  system: Zoom in where the page is too small to read. Then give the answer alone, as <answer>...</answer>.
  val_fraction: 0.02
  global_batch_size: 16
  max_pixels: 524288  # 512 tokens for the page, and at most as many for each zoom
  max_length: 4096
trainer:
  default_root_dir: runs/agent-zoom-2b
  max_epochs: 1
  gradient_clip_val: 1.0
checkpoint: {every_n_steps: 50}
