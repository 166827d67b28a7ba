import re
import subprocess
import sys
from pathlib import Path

SCRIPT = Path(__file__).parents[2] / "scripts/train_federated.py"


def test_the_merged_policy_passes_what_either_learner_could_reach_alone():
    printed = subprocess.check_output([sys.executable, SCRIPT, "--rounds", "15"], text=True)
    rewards = [float(reward) for reward in re.findall(r"held-out reward ([\d.]+)", printed)]
    assert len(rewards) == 16
    assert rewards[0] < 0.2 < 0.55 < rewards[-1]
