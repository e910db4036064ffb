"""Run the benchmarks of docs/performance.md sequentially. Use an idle machine."""

import argparse
import subprocess
import sys

# The benchmarks that need no external data.
DEFAULT_BENCHMARKS = [
    *["peer", "plain_loops", "networks", "decoding", "dptmo", "search"],
    *["interfaces", "memory", "scale", "overhead"],
]
PEER_BENCHMARKS = {"peer", "decoding", "gpu"}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("names", nargs="*", default=DEFAULT_BENCHMARKS)
parser.add_argument("--peer", help="a checkout of v-iashin/video_features")
parser.add_argument("--annotations", help="a file of real sentences; adds the sentences benchmark")
args = parser.parse_args()

commands = [
    [name, *(["--peer", args.peer] if args.peer and name in PEER_BENCHMARKS else [])]
    for name in args.names
]
if args.annotations:
    commands.append(["sentences", args.annotations])
has_failed = False
for name, *options in commands:
    print(f"\n## {name}", flush=True)
    has_failed |= bool(subprocess.call([sys.executable, "-m", f"benchmarks.{name}", *options]))
sys.exit(has_failed)
