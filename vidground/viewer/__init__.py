"""The web viewer for browsing and searching a store."""
