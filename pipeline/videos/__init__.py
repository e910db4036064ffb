"""Video files: discovery, ids, frame sampling and transcoding."""
