"""The diffusion model families, and the networks of Wan 2.1 and FLUX.1 on Megatron's layers."""
