"""What a language model learns from its rows. A task holds one of these, so any objective meets any model."""
