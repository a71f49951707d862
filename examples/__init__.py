"""Programs that show funcgraph_dist at work. Run one with `python -m examples.NAME`."""
