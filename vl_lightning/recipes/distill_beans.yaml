# The run `beans` teaches a fresh SmolVLM-256M on photos without labels. It needs no GPU.
model:
  name_or_path: HuggingFaceTB/SmolVLM-256M-Instruct
  objective:
    class_path: Distill
    init_args: {teacher: runs/beans, on_policy: true, max_new_tokens: 8}
  lora: {r: 32, alpha: 32, parts: [language, merger]}
  optimizer: {lr: 5.0e-4, merger_lr: 2.0e-4, betas: [0.9, 0.99]}
  scheduler: {name: cosine, warmup: 0.05}
  generation: {max_new_tokens: 12}
  metrics: [exact_match]
data:
  train: unlabelled  # a folder of photos
  val: validation  # a folder for each class; its labels only score the student
  prompt: Leaf condition?
  global_batch_size: 8
  max_pixels: 262144  # one tile, 64 tokens
trainer:
  default_root_dir: runs/distill-beans
  max_steps: 160
  val_check_interval: 160
  gradient_clip_val: 1.0
  callbacks:  # the average of the last 20 steps or so is what is validated and saved
    - {class_path: lightning.pytorch.callbacks.EMAWeightAveraging, init_args: {decay: 0.95}}
