"""One file per encoder family. Each imports its heavy libraries inside `build_network`."""
