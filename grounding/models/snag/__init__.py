"""SnAG ("Scalable and Accurate Video Grounding"): a video pyramid with late sentence fusion."""
