# Temporal grounding on Charades-STA, with a head. The settings are a starting point, not a result.
model:
  name_or_path: Qwen/Qwen3-VL-2B-Instruct
  lora: {r: 64, alpha: 64, dropout: 0.1, modules: [q_proj, k_proj, v_proj, o_proj]}
  heads:
    grounding: {class_path: vl_lightning.heads.TemporalGrounding}
  token_loss_weight: 0
  optimizer: {lr: 1.0e-4}
  scheduler: {name: cosine, warmup: 0.03}
data:
  train: {path: charades_sta_train.txt, media_root: Charades_v1_480}
  test: {path: charades_sta_test.txt, media_root: Charades_v1_480}
  val_fraction: 0.05
  global_batch_size: 32
  video_fps: 1
  video_max_frames: 150
  video_max_pixels: 65536  # 64 tokens for each pair of frames
trainer:
  default_root_dir: runs/charades-sta-2b
  max_epochs: 1
  gradient_clip_val: 1.0
