"""The extraction request, its plan, and the engine that runs it."""
