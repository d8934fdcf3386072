"""Train on the tables that standard input names, in whichever checkout PYTHONPATH names.

It runs as a script, and uses only the public interface, so that it suits every release.
"""

import json
import sys
from pathlib import Path

import fedltf

if __name__ == "__main__":
    if not Path(fedltf.__file__).is_relative_to(sys.argv[1]):
        raise SystemExit(f"fedltf came from {fedltf.__file__}, not from {sys.argv[1]}.")
    for line in sys.stdin:
        fedltf.train(*json.loads(line), quiet=True)
        print("done", flush=True)
