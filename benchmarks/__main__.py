"""python -m benchmarks [NAME ...] [--plot FILE]: print the named figures, or all but `wide`, as a table."""

import argparse
import importlib
import logging

from benchmarks.rig import Stock

BENCHMARKS = {
    "celery_peer": ["sequence", "fan_out", "small_runs", "payloads"],
    "scale": [
        "large_fan_outs",
        "async_tasks",
        "workers",
        "limits",
        "fairness",
        "started_runs",
        "dormant_runs",
        "durable",
        "footprint",
        "cold_start",
    ],
    # Last, since loading LangChain attaches the bridge to this process.
    "langgraph_peer": ["resume", "cache_hit", "chunks", "turns", "from_a_node", "token_delay"],
    "wide": ["wide"],
}


def number(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def plot(figures, path):
    from matplotlib.figure import Figure

    compared = [each for each in figures if each.against.startswith(("Celery", "LangGraph"))][::-1]
    picture = Figure(figsize=(9, 0.36 * len(compared) + 1), layout="constrained")
    axes = picture.subplots()
    for peer, colour in (("Celery", "#2a6fb0"), ("LangGraph", "#c9781e")):
        ratios = [each.ratio if each.against.startswith(peer) else float("nan") for each in compared]
        bars = axes.barh([each.measure for each in compared], [r - 1 for r in ratios], left=1, color=colour)
        bars.set_label(f"against {peer}")
        axes.bar_label(bars, [f"{ratio:.2g}x" for ratio in ratios], padding=3)
    axes.set_xscale("log")
    axes.set_xticks(ticks := [0.25, 0.5, 1, 2, 5, 10, 20, 50], [f"{tick}x" for tick in ticks])
    axes.axvline(1, color="black", linewidth=1)
    axes.set_xlabel("speed of funcgraph_dist over the peer's")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    picture.savefig(path, dpi=100)


def main():
    modules = {name: module for module, names in BENCHMARKS.items() for name in names}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=", ".join(modules))
    parser.add_argument("--plot", help="also draw the ratios to this image file")
    options = parser.parse_args()
    if unknown := set(options.names) - modules.keys():
        parser.error(f"There is no benchmark {unknown.pop()!r}.")
    logging.getLogger("funcgraph_dist").setLevel(logging.ERROR)

    figures = []
    print("| measure | ours | compared with | its figure | ratio |\n|---|--:|---|--:|--:|")
    with Stock() as stock:
        for name in options.names or [name for name in modules if name != "wide"]:
            for each in getattr(importlib.import_module(f"benchmarks.{modules[name]}"), name)(stock):
                figures.append(each)
                beside = f"{each.against} | {number(each.peer)} | {each.ratio:.2f}x" if each.peer else "| |"
                print(f"| {each.measure} | {number(each.ours)} {each.unit} | {beside} |", flush=True)
    if options.plot:
        plot(figures, options.plot)


main()
