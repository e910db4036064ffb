"""Import and export of other tools' feature files."""
