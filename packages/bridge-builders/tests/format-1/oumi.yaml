model: {model_name: model, torch_dtype_str: float32}
data:
  train:
    collator_name: text_completions_only_with_padding
    mixture_strategy: all_exhausted
    datasets:
      - {dataset_name: text_sft, dataset_path: chats.jsonl, mixture_proportion: 0.6, shuffle: true}
      - {dataset_name: tatsu-lab/alpaca, dataset_path: alpaca.jsonl, mixture_proportion: 0.4}
training:
  trainer_type: TRL_SFT
  use_peft: true
  output_dir: run
  max_steps: 2
  per_device_train_batch_size: 3
  learning_rate: 0.05
  lr_scheduler_type: constant
  save_final_model: false
  enable_tensorboard: false
peft: {lora_r: 2, lora_target_modules: [q_proj, v_proj]}
