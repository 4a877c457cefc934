task: vlm
output: qwen-run
model:
  source: qwen
  revision: null
  init: source
  layers: null
  precision: fp32
  compile: false
  recompute: false
  dropout: true
  backend: null
  fp8: null
  trust_remote_code: false
  add_tokens: []
  processor_options:
    fps: 1
  freeze:
  - vision
data:
  train: rows.jsonl
  validation: null
  validation_share: 0.0
  columns:
    prompt: null
    response: null
    messages: null
    text: null
    image: null
    video: null
    audio: null
  encoding: null
  chat_template: null
  template_options: {}
  template_date: null
  special_tokens: text
  loss_on: assistant
  max_length: 8192
  overlong: error
  max_bad_rows: 0
  pack: true
  shuffle: true
  workers: null
  video_fps: 2.0
  video_max_frames: 16
train:
  steps: 2
  epochs: null
  seed: 0
  batch_size: 2
  micro_batch_tokens: 2048
  validate_every: 100
  patience: null
  preview: []
optimizer:
  lr: 0.01
  min_lr: 0.0
  schedule: constant
  warmup_steps: 0
  warmup_share: 0.0
  warmup_from_zero: false
  cycles: null
  decay_share: 0.2
  weight_decay: 0.0
  betas:
  - 0.9
  - 0.999
  eps: 1.0e-08
  clip: 1.0
parallel:
  tensor: 1
  pipeline: 1
  context: 1
  expert: 1
  stage_layers: null
  overlap: false
lora:
  rank: 2
  alpha: null
  targets: null
  dropout: 0.0
  dora: false
  adapter: null
dpo:
  beta: 0.1
  reference: null
ema:
  decay: null
  warmup: false
checkpoint:
  every: 100
  every_minutes: null
  keep: 2
  best: null
  lower_is_better: null
  background: false
logging:
  tensorboard: false
  wandb_project: null
  wandb_name: null
  peak_tflops: null
  trace_steps: []
tensor_inspect:
  enabled: false
  features: null
  feature_dirs: null
  log_dir: null
  init_training_step: 0
  allow_custom_feature_dirs: false
