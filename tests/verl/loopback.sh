#!/usr/bin/env bash
# Runs a command in a network namespace that has only loopback, where the system allows one.
set -euo pipefail

if unshare --map-root-user --net ip link set lo up 2>/dev/null; then
    exec unshare --map-root-user --net bash -c 'ip link set lo up && exec "$@"' bash "$@"
fi
echo "No network namespace is available, so only the settings in conftest.py keep Ray on loopback." >&2
exec "$@"
