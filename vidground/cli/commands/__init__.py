"""The commands. Each module has a Typer `app`, and defers slow imports until a command runs."""
