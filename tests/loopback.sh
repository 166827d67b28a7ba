#!/usr/bin/env bash
# Runs a command that starts Ray or vLLM so that it reaches nothing but loopback. Download its models beforehand.
set -euo pipefail

export ROLLOUT_TESTS_ON_LOOPBACK=1 HF_HUB_OFFLINE=1 HF_HOME=${HF_HOME:-$HOME/.cache/huggingface} WANDB_MODE=offline
export RAY_USAGE_STATS_ENABLED=0 VLLM_NO_USAGE_STATS=1 DO_NOT_TRACK=1 VLLM_HOST_IP=127.0.0.1 GLOO_SOCKET_IFNAME=lo
export RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0 # or Ray finds its address by pointing a socket at an outside one

# Unless its home has this file, Ray asks cloud metadata services where it runs, even with reporting off.
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
export HOME=$scratch
echo '{}' >"$HOME/ray_bootstrap_config.yaml"

if unshare --map-root-user --net ip link set lo up 2>/dev/null; then
    unshare --map-root-user --net bash -c 'ip link set lo up && exec "$@"' bash "$@"
else
    echo "No network namespace is available, so only these settings keep the command on loopback." >&2
    "$@"
fi
