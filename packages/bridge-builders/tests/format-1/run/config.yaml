task: oumi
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
data:
  train:
    datasets:
    - dataset_name: text_sft
      dataset_path: chats.jsonl
      subset: null
      split: train
      dataset_kwargs: {}
      sample_count: null
      mixture_proportion: 0.6
      shuffle: true
      seed: null
      shuffle_buffer_size: 1000
      trust_remote_code: false
      transform_num_workers: null
    - dataset_name: tatsu-lab/alpaca
      dataset_path: alpaca.jsonl
      subset: null
      split: train
      dataset_kwargs: {}
      sample_count: null
      mixture_proportion: 0.4
      shuffle: false
      seed: null
      shuffle_buffer_size: 1000
      trust_remote_code: false
      transform_num_workers: null
    collator_name: text_completions_only_with_padding
    collator_kwargs: {}
    pack: false
    stream: false
    train_target: null
    target_col: null
    mixture_strategy: all_exhausted
    seed: null
    use_torchdata: null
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
  max_length: 1024
  overlong: truncate
  max_bad_rows: 0
  pack: true
  shuffle: true
  workers: null
train:
  steps: 2
  epochs: null
  seed: 42
  batch_size: 3
  micro_batch_tokens: 2048
  validate_every: null
  preview: []
optimizer:
  lr: 0.05
  min_lr: 0.0
  schedule: constant
  warmup_steps: 0
  warmup_share: 0.0
  warmup_from_zero: true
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
  alpha: 8.0
  targets:
  - q_proj
  - v_proj
  dropout: 0.0
  dora: false
  adapter: null
dpo:
  beta: 0.1
ema:
  decay: null
  warmup: false
checkpoint:
  every: 500
  keep: null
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
oumi:
  tokenizer_name: null
  tokenizer_pad_token: null
  tokenizer_kwargs: {}
  chat_template: null
  model_kwargs: {}
  attn_implementation: null
  freeze_layers: []
  lora_exclude_modules: null
  lora_target_parameters: null
  lora_modules_to_save: null
  lora_bias: none
  lora_init_weights: default
  max_prompt_length: null
  data_seed: 42
  save_final_model: false
  peft_save_mode: adapter_only
  save_epoch: false
  eval_epoch: false
  metrics_function: null
  logging_steps: 50
  include_performance_metrics: false
  log_model_summary: false
  use_deterministic: false
  empty_device_cache_steps: null
  rows_per_pass: 8
  from_script: false
  notices:
  - 'training.per_device_train_batch_size: a step has 3 rows over all ranks; train.micro_batch_tokens
    sizes a pass'
