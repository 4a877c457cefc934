"""The network, and what one forward pass takes."""
