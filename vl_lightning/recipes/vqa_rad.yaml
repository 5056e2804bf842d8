# SmolVLM-256M on VQA-RAD. Run it in the folder that has trainset.json, testset.json and images/. It needs no GPU.
model:
  name_or_path: HuggingFaceTB/SmolVLM-256M-Instruct
  lora: {r: 32, alpha: 64}
  optimizer: {lr: 1.0e-3, betas: [0.9, 0.99]}
  scheduler: {name: linear, warmup: 0.03}
  generation: {max_new_tokens: 32}
  metrics: [caseless_match]
data:
  train:
    path: trainset.json
    media_root: images
    columns: {image: image_name}
    answer: "{answer:lower}"  # the file mixes Yes and yes
  test:
    path: testset.json
    media_root: images
    columns: {image: image_name}
    answer: "{answer:lower}"
    score_by: answer_type
  global_batch_size: 32
  media_group_size: 16
  max_pixels: 262144  # one tile, 64 tokens
trainer:
  default_root_dir: runs/vqa-rad
  max_epochs: 4
  gradient_clip_val: 1.0
checkpoint: {every_n_steps: 96}
test_after_fit: true
