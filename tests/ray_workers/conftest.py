import os

import pytest

if not os.getenv("ROLLOUT_TESTS_ON_LOOPBACK"):
    pytest.exit("these tests start Ray, so run them under tests/loopback.sh")
