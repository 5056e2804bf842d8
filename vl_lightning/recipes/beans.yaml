# SmolVLM-256M on photos of bean leaves. Run it in the folder that has train/ and validation/. It needs no GPU.
model:
  name_or_path: HuggingFaceTB/SmolVLM-256M-Instruct
  lora: {r: 32, alpha: 32, parts: [language, merger]}
  optimizer: {lr: 5.0e-4, merger_lr: 2.0e-4, betas: [0.9, 0.99]}
  scheduler: {name: cosine, warmup: 0.05}
  generation: {max_new_tokens: 12}
  metrics: [exact_match]
data:
  train: train  # a folder for each class, whose name is the answer
  val: validation
  prompt: Leaf condition?
  global_batch_size: 16
  max_pixels: 262144  # one tile, 64 tokens
trainer:
  default_root_dir: runs/beans
  max_epochs: 4
  gradient_clip_val: 1.0
  callbacks:  # the average of the last 30 steps or so is what is validated and saved
    - {class_path: lightning.pytorch.callbacks.EMAWeightAveraging, init_args: {decay: 0.97}}
checkpoint: {monitor: val/exact_match, every_n_epochs: 1}
