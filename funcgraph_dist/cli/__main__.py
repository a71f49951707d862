from funcgraph_dist.cli import main

main(prog_name="funcgraph")
