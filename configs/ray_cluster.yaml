# Run from the repository's root: rollout generate configs/ray_cluster.yaml --output runs/ray
# As it stands, this starts a local Ray. To use a cluster, set RAY_ADDRESS, or `address` below.
model: HuggingFaceTB/SmolLM2-135M-Instruct
dtype: float32
backend: ray
workers: 2
backend_options:
  worker_backend: transformers # or vllm
  # address: auto
  # gpus_per_worker: 1
  # cpus_per_worker: 4
prompts: configs/demo_prompts.jsonl
budget: 48
group_size: 4
rewards:
  - configs/demo_rewards.py:mentions_answer
