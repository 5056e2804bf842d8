# A small model learns, by reward alone, to open a box and name the colour in it. It needs no download.
model:
  name_or_path: demo:box_guesser
  objective:
    class_path: GRPO
    init_args: {environment: vl_lightning.demo.box.ClosedBox, generations: 8, max_new_tokens: 8, max_turns: 2}
  train: [merger]
  optimizer: {lr: 5.0e-4}
  score_untuned: true
data:
  train: demo:boxes/train.jsonl
  val: demo:boxes/val.jsonl
  global_batch_size: 16
  max_length: 96
trainer:
  default_root_dir: runs/demo-agent
  devices: 1
  max_steps: 96
  val_check_interval: 16
  gradient_clip_val: 1.0
