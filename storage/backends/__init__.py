"""Object storage on a local file system or S3."""
