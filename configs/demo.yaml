# Run from the repository's root: rollout generate configs/demo.yaml --output runs/demo
model: HuggingFaceTB/SmolLM2-135M-Instruct
dtype: float32
prompts: configs/demo_prompts.jsonl
budget: 48
group_size: 4
rewards:
  - configs/demo_rewards.py:mentions_answer
