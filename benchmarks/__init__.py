"""`make bench`: funcgraph_dist beside its peers, on a Redis and workers that it starts itself."""
