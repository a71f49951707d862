"""A run's life: opening a leg, ending it, started runs, streams and state."""
