"""The engine: channels, nodes, supersteps, and the runs, streams and states made of them."""
