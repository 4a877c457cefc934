"""Wan and FLUX: what each is, and its network on Megatron layers."""
