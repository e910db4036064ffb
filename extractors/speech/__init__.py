"""The networks of speech recognition: Whisper, and a voice activity detector."""
