format_version: 1
complete: true
config:
  model: tiny
  revision:
  backend: transformers
  dtype: auto
  device:
  kv_cache_gb: 4.0
  max_samples: 512
  prompts: prompts.jsonl
  limit:
  chat_template_kwargs: {}
  output: run
  schema:
  regex:
  constraint:
  budget: 256
  group_size: 2
  seed: 0
  temperature: 1.0
  top_k: 5
  top_p:
  rewards:
  - scores.py:half
  reward_weights:
versions:
  reach-rollout: 0.1.0
  torch: 2.13.0+cpu
  transformers: 5.27.1
  tokenizers: 0.23.3
shards: 1
