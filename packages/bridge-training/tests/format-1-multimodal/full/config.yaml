task: language
output: full
model:
  source: model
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
data:
  train: rows.jsonl
  validation: null
  validation_share: 0.0
  columns:
    prompt: null
    response: null
    messages: null
    text: null
  encoding: null
  chat_template: null
  template_options: {}
  loss_on: assistant
  max_length: 2048
  overlong: error
  max_bad_rows: 0
  pack: true
  shuffle: true
  workers: null
train:
  steps: 2
  epochs: null
  seed: 0
  batch_size: 4
  micro_batch_tokens: 2048
  validate_every: 100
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
  rank: null
  alpha: null
  targets: null
  dropout: 0.0
  dora: false
  adapter: null
dpo:
  beta: 0.1
ema:
  decay: null
  warmup: false
checkpoint:
  every: 100
  keep: 2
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
