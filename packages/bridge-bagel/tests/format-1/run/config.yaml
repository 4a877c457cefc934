task: bagel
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
  vit: null
  vae: null
  max_latent_size: null
  latent_patch_size: null
  timestep_shift: 1.0
  freeze: []
data:
  train:
  - path: captions.parquet
    weight: 1.0
    split: null
    subset: null
    mandatory: true
    images: null
    parquet_info: null
  - path: shards
    weight: 3.0
    split: null
    subset: null
    mandatory: false
    images: null
    parquet_info: null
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
  max_length: 16384
  overlong: skip
  max_bad_rows: 0
  pack: true
  shuffle: true
  workers: null
  latent_sides:
  - 8
  - 16
  vit_sides:
  - 8
  - 16
  edit_vit_sides:
  - 8
  - 12
  max_pixels: 2007040
  video_frames:
  - 8
  - 12
  official_quirks: false
train:
  steps: 2
  epochs: null
  seed: 0
  batch_size: 1
  micro_batch_tokens: 36864
  validate_every: 100
  preview: []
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
  - 0.95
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
  targets:
  - mlp.down_proj
  dropout: 0.0
  dora: false
  adapter: null
  expert: null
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
packing:
  expected_tokens: 130
  max_tokens: null
  prefer_buffer_before: null
  buffer_size: 2
  text_dropout: 0.1
  vit_dropout: 0.3
  vae_dropout: 0.3
loss:
  ce_weight: 1.0
  mse_weight: 1.0
  ce_reweighting: false
