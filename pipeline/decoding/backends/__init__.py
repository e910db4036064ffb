"""One module per decoder backend."""
