# vl_lightning config, format version 1
# lightning.pytorch==2.6.6
seed_everything: 42
trainer:
  accelerator: auto
  strategy: auto
  devices: auto
  num_nodes: -1
  precision: 32-true
  logger: false
  callbacks: null
  fast_dev_run: false
  max_epochs: -1
  min_epochs: null
  max_steps: 2
  min_steps: null
  max_time: null
  limit_train_batches: null
  limit_val_batches: null
  limit_test_batches: null
  limit_predict_batches: null
  overfit_batches: 0.0
  val_check_interval: null
  check_val_every_n_epoch: 1
  num_sanity_val_steps: 0
  log_every_n_steps: 1
  enable_checkpointing: null
  enable_progress_bar: null
  enable_model_summary: false
  accumulate_grad_batches: 1
  gradient_clip_val: null
  gradient_clip_algorithm: null
  deterministic: null
  benchmark: null
  inference_mode: true
  use_distributed_sampler: true
  profiler: null
  detect_anomaly: false
  barebones: false
  plugins: null
  sync_batchnorm: false
  reload_dataloaders_every_n_epochs: 0
  default_root_dir: reread/run
  enable_autolog_hparams: true
  model_registry: null
model:
  name_or_path: base
  lora:
    r: 1
    alpha: 32.0
    dropout: 0.0
    bias: none
    parts:
    - language
    modules:
    - q_proj
    exclude: []
    experts: false
    dora: false
    rslora: false
  train: []
  new_tokens: []
  heads: {}
  optimizer:
    name: sgd
    lr: 0.0001
    weight_decay: 0.0
    lora_lr: null
    head_lr: null
    vision_lr: null
    merger_lr: null
    betas:
    - 0.9
    - 0.999
    eps: 1.0e-08
    momentum: 0.0
    init_args: {}
  scheduler:
    name: cosine
    warmup: 0.03
    monitor: val/loss
    mode: auto
    patience: 2
    factor: 0.5
  activation_checkpointing: auto
  quantization: null
  generation:
    max_new_tokens: 2
    temperature: 0.0
    top_p: 1.0
    top_k: 0
    repetition_penalty: 1.0
    thinking: false
  metrics:
  - exact_match
  score_untuned: false
  token_loss_weight: 1.0
  router_loss_weight: 0.0
  merge_adapter: false
  base: null
  trust_heads: false
  config_overrides: {}
  random_weights: false
  objective: null
  predictions_path: null
  compile: auto
  revision: null
data:
  train: reread/rows.jsonl
  val: null
  test: null
  predict: null
  global_batch_size: 4
  shuffle: true
  group_by_type: false
  media_group_size: 1
  val_fraction: 0.25
  max_length: 8192
  max_pack_tokens: 8192
  min_pixels: null
  max_pixels: null
  video_fps: null
  video_max_frames: null
  video_max_pixels: null
  processor_path: null
  on_error: fail
  max_skipped: 100
  allow_urls: false
  share_prefixes: true
  feature_cache: auto
  feature_cache_gb: 20.0
  cache_dir: null
  num_workers: 0
  synthetic:
    count: 256
    length: 256
    grid:
    - 2
    - 8
    - 8
    kinds:
    - image
    seed: 0
  prompt: null
  system: null
  transform: null
checkpoint:
  every_n_steps: 500
  every_n_epochs: null
  every_n_minutes: null
  keep: 3
  weights_only: false
  monitor: val/exact_match
  mode: auto
  patience: null
  use_best: false
hub:
  repo_id: null
  private: true
  checkpoints: false
test_after_fit: false
model_class: null
data_class: null
ckpt_path: null
weights_only: null
