"""Definitions that every package may import. Only the standard library is used here."""
