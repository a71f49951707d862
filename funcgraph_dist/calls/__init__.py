"""Calls: how a body or a task makes them, waits for them and replays them, and how one attempt of one runs."""
