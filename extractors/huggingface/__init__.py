"""Loading and preprocessing shared by the Hugging Face encoders."""
