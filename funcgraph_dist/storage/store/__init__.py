"""The store: items that all threads share."""
