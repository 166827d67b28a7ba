# Start the server as docs/vllm.md says. Then, from the repository's root:
#   rollout generate configs/vllm_server.yaml --output runs/served
model: HuggingFaceTB/SmolLM2-135M-Instruct
backend: vllm
server: http://127.0.0.1:8000
prompts: configs/demo_prompts.jsonl
budget: 48
group_size: 8
rewards:
  - configs/demo_rewards.py:mentions_answer
