"""From a video's audio and subtitles to the rows of `whisper` and `transcript`."""
