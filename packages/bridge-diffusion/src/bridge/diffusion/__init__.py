"""Flow-matching models of video and images."""
