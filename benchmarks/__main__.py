"""python -m benchmarks [NAME ...] [--plot FILE]: print the named figures, or all but `wide`, in Markdown."""

import argparse
import importlib
import logging
import os
import resource
import sys

SCHEDULER = {
    "call_cost": ["call_cost"],
    "long_steps": ["long_steps"],
    "large_fleet": ["large_fleet"],
    "waiting": ["waiting"],
    "tenants": ["small_tenant", "keyed_limits"],
}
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
        "footprint",
        "cold_start",
    ],
    **SCHEDULER,
    # These come last, since loading LangChain attaches the bridge to this process.
    "langgraph_peer": ["resume", "cache_hit", "chunks", "turns", "from_a_node", "token_delay"],
    "growth": ["chat", "state_graph", "shared_argument", "finished_call"],
    "wide": ["wide"],
}
PEERS = {"Celery": "#2a6fb0", "LangGraph": "#c9781e"}


def times(ratio):
    return f"{ratio:.0f}x" if ratio >= 10 else f"{ratio:#.2g}x"


def number(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def row(figure):
    """The head of the table in docs/performance.md that a figure belongs to, and its row there."""
    ours, peer = f"{number(figure.ours)} {figure.unit}", figure.peer and f"{number(figure.peer)} {figure.unit}"
    if figure.against in PEERS:
        head = f"| measure | ours | {figure.against} | its best set-up | ratio |\n|---|--:|--:|---|--:|"
        cells = [ours, peer, figure.setup, times(figure.ratio)]
    elif figure.setup:
        head = "| items | usual size | µs each | at ten times the size |\n|---|--:|--:|--:|"
        cells = [figure.setup, number(figure.peer), number(figure.ours)]
    else:
        head = "| measure | figure |\n|---|--:|"
        cells = [f"{ours}, {figure.ratio:.0%} of {figure.against}" if peer else ours]
    return head, f"| {' | '.join([figure.measure, *cells])} |"


def plot(figures, path):
    from matplotlib.figure import Figure

    compared = [each for each in figures if each.against in PEERS][::-1]
    picture = Figure(figsize=(10, 0.36 * len(compared) + 1), layout="constrained")
    axes = picture.subplots()
    labels = [each.measure.partition(";")[0].replace("`", "") for each in compared]
    for peer, colour in PEERS.items():
        ratios = [each.ratio if each.against == peer else float("nan") for each in compared]
        bars = axes.barh(labels, [r - 1 for r in ratios], left=1, color=colour)
        bars.set_label(f"against {peer}")
        axes.bar_label(bars, [times(ratio) for ratio in ratios], padding=3)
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
    parser.add_argument("names", nargs="*", help=", ".join([*modules, "scheduler (a group of these)"]))
    parser.add_argument("--plot", help="also draw the ratios to this image file")
    options = parser.parse_args()
    if "scheduler" in options.names:
        options.names.remove("scheduler")
        options.names += [name for names in SCHEDULER.values() for name in names]
    if unknown := set(options.names) - modules.keys():
        parser.error(f"There is no benchmark {unknown.pop()!r}.")
    logging.getLogger("funcgraph_dist").setLevel(logging.ERROR)
    os.environ["LANGSMITH_TRACING_V2"] = "false"  # It overrides the other names, and tracing would slow LangGraph.
    # Celery's 200 calling threads hold more sockets than some systems allow by default.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(4096, hard)), hard))

    figures, tables = [], {}
    for name in options.names or [name for name in modules if name != "wide"]:
        for figure in getattr(importlib.import_module(f"benchmarks.{modules[name]}"), name)():
            figures.append(figure)
            head, line = row(figure)
            tables.setdefault(head, []).append(line)
            print(line, file=sys.stderr, flush=True)
    for head, lines in tables.items():
        print("", head, *lines, sep="\n")
    if options.plot:
        plot(figures, options.plot)


main()
