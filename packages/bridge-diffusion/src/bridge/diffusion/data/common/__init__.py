"""What every diffusion model's data share."""
