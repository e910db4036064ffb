"""The decoder subprocess and its client."""
