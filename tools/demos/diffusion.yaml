# A Wan of 1.2 million parameters for the moving squares of docs/diffusion-reference.md.
task: wan
output: runs/squares
model:
  init: random
  vae: stabilityai/sd-vae-ft-mse
  text_encoder: google-t5/t5-small
  text_length: 4
  architecture: {num_layers: 4, num_attention_heads: 4, attention_head_dim: 32, ffn_dim: 384}
data: {train: squares-latents}
train: {steps: 1200, batch_size: 24}
optimizer: {lr: 2.0e-3, schedule: cosine, warmup_steps: 50, betas: [0.9, 0.99]}
ema: {decay: 0.99}
checkpoint: {every: 600}
flow: {preset: pretrain, shift: 3, logit_std: 0.8, caption_dropout: 0.1}
sample: {steps: 20, guidance: 3}
