"""What extraction does: probing, decoding, the timeline, annotations, recipes, the engine."""
