"""Replay's decisions, with no I/O: a caller's history, the matching of its calls, and the waits that it missed."""
