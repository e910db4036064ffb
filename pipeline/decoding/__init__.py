"""From a video file to resized frames. Decoding runs in child processes."""
