task: wan
output: run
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
  vae: null
  text_encoder: null
  text_length: 32
  architecture: {}
  keep_attention: false
data:
  train: shards
  validation: null
  validation_share: 0.0
  columns:
    prompt: null
    response: null
    messages: null
    text: null
    file: null
    caption: null
  encoding: null
  chat_template: null
  template_options: {}
  loss_on: assistant
  max_length: 131072
  overlong: error
  max_bad_rows: 0
  pack: true
  shuffle: true
  workers: null
  resolution: null
  aspect_ratios:
  - 1.0
  - 1.333
  - 1.5
  - 1.778
  - 2.333
  frames: null
  fps: null
train:
  steps: 2
  epochs: null
  seed: 0
  batch_size: 2
  micro_batch_tokens: 2048
  validate_every: 100
  preview: []
  preview_every: 500
optimizer:
  lr: 0.05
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
  rank: 1
  alpha: null
  targets:
  - to_v
  dropout: 0.0
  dora: false
  adapter: null
dpo:
  beta: 0.1
ema:
  decay: 0.5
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
flow:
  preset: pretrain
  sampler: null
  logit_mean: null
  logit_std: null
  shift: null
  mix_uniform_ratio: null
  sigma_min: 0.0
  sigma_max: 1.0
  weighted: null
  caption_dropout: 0.5
  embedded_guidance: null
sample:
  width: null
  height: null
  frames: null
  fps: null
  steps: 2
  guidance: null
  embedded_guidance: null
  negative_prompt: null
  scheduler: null
  shift: null
