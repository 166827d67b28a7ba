"""Seconds from starting Python to the first JSON sample, with an empty numba cache and then with a filled one."""

import os
import subprocess
import sys
import tempfile
import time

from workloads import MODEL

PROGRAM = f"""
from rollout import JsonSchema, RolloutManager, Task
schema = JsonSchema({{"type": "object", "additionalProperties": {{"type": "string"}}}})
RolloutManager.from_pretrained({MODEL!r}).generate([Task("Describe Paris as JSON.", schema, 16)])
"""

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache:
        for name in ("empty cache", "filled cache"):
            began = time.perf_counter()
            subprocess.run([sys.executable, "-c", PROGRAM], env=os.environ | {"NUMBA_CACHE_DIR": cache}, check=True)
            print(f"{name}: {time.perf_counter() - began:.1f} s")
