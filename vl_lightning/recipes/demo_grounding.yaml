# A small Qwen3-VL with random weights and a grounding head learn when a ball of a given colour is in view.
# It needs no download and no GPU. For your own clips, add --data.train and --data.val.
model:
  name_or_path: demo:model
  lora: {r: 16, alpha: 32, parts: [language]}
  train: [merger]
  heads:
    grounding:
      class_path: vl_lightning.heads.TemporalGrounding
      init_args: {width: 64, attention_heads: 4}
  token_loss_weight: 0
  optimizer: {lr: 1.0e-3}
  score_untuned: true
data:
  train: demo:clips/train.jsonl
  val: demo:clips/val.jsonl
  global_batch_size: 16
  media_group_size: 2
  video_fps: 2
  video_max_frames: 64
  video_max_pixels: 4096
trainer:
  default_root_dir: runs/demo_grounding
  devices: 1
  max_steps: 700
  val_check_interval: 100
  gradient_clip_val: 1.0
checkpoint: {every_n_steps: 100}
