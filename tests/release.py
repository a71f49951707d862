"""A released version of the package, taken from this repository's history, to run beside today's."""

import os
import subprocess

from tests.harness import ROOT

FORMAT_1 = "d5f1767"


def check_out(commit, folder):
    """Unpack that commit's package into `folder`, and return the variables with which a process imports it."""
    archive = subprocess.run(["git", "archive", commit, "funcgraph_dist", "workers"], cwd=ROOT, capture_output=True)
    assert archive.returncode == 0, f"This needs commit {commit}. In a shallow clone, run: git fetch --unshallow"
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return {"PYTHONPATH": os.pathsep.join(map(str, (folder, ROOT)))}
