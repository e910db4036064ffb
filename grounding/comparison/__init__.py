"""Tables and curves that compare runs and prediction files."""
