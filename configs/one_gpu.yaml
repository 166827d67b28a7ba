# Run from the repository's root: rollout generate configs/one_gpu.yaml --output runs/gpu
# vLLM in this process, on one GPU. Needs the `vllm` extra.
model: HuggingFaceTB/SmolLM2-135M-Instruct
dtype: bfloat16
backend: vllm
backend_options: # any of vLLM's engine arguments
  gpu_memory_utilization: 0.8
  max_model_len: 4096
prompts: configs/demo_prompts.jsonl
budget: 48
group_size: 8
rewards:
  - configs/demo_rewards.py:mentions_answer
