"""The Prefect server process, embedded runs and deployments."""
