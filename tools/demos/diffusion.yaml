# A Wan of 1.3 million parameters for the moving squares of docs/diffusion.md.
task: wan
output: runs/squares
model:
  init: random
  vae: stabilityai/sd-vae-ft-mse
  text_encoder: google-t5/t5-small
  text_length: 16
  architecture: {num_layers: 4, num_attention_heads: 4, attention_head_dim: 32, ffn_dim: 384}
data: {train: squares-latents}
train: {steps: 1800, batch_size: 16}
optimizer: {lr: 1.0e-3, schedule: cosine, warmup_steps: 50, betas: [0.9, 0.99]}
ema: {decay: 0.99}
checkpoint: {every: 600}
flow: {preset: pretrain, caption_dropout: 0.1}
sample: {steps: 20, guidance: 3}
