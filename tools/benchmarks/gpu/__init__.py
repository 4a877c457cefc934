"""Models of the real shapes with random weights, on one GPU, each beside its peers."""
