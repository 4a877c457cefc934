"""Models that read images, video and sound."""
