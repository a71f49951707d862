"""A web service whose agent outlives it. README.md says how to run it."""
