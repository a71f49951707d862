"""python -m tests.chaos"""

import argparse
import secrets
import shutil
import sys
import tempfile
from pathlib import Path

from tests.chaos import driver
from tests.chaos.faults import FAULTS

parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=sys.modules[__package__].__doc__)
parser.add_argument("--seed", type=int, default=secrets.randbelow(10**6), help="picks faults and workflows")
parser.add_argument("--faults", type=int, default=500, help="how many (default: %(default)s)")
parser.add_argument("--only", nargs="+", choices=FAULTS, metavar="FAULT", help=f"any of: {', '.join(FAULTS)}")
parser.add_argument("--engine", type=Path, help="a folder that holds another copy of funcgraph_dist to run")
options = parser.parse_args()
if options.faults < 0:
    parser.error("--faults must be 0 or more")

folder = Path(tempfile.mkdtemp(prefix="funcgraph-chaos-"))
print(f"Seed {options.seed}, {options.faults} faults. Logs are in {folder}, and stay if a check fails.", flush=True)
report = driver.run(folder, options.seed, options.faults, only=options.only, engine=options.engine)
print(report)
if report.violations:
    sys.exit(1)
shutil.rmtree(folder)
