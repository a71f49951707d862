"""A run's record in Redis: its calls, its values and its events."""
