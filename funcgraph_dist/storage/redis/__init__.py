"""Speaking to Redis: connections, the commands that change it, the messages that it sends, and its keys."""
