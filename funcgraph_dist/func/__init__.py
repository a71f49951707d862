"""The two decorators, which turn a user's functions into entrypoints and tasks."""
