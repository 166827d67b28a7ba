format_version: 1
config:
  model: tiny
  revision: null
  backend: transformers
  dtype: auto
  device: null
  kv_cache_gb: 4.0
  max_samples: 512
  prompts: prompts.jsonl
  limit: null
  chat_template_kwargs: {}
  output: run
  schema: null
  regex: null
  constraint: null
  budget: 256
  group_size: 2
  seed: 0
  temperature: 1.0
  top_k: 5
  top_p: null
  rewards:
  - scores.py:half
  reward_weights: null
versions:
  reach-rollout: 0.1.0
  torch: 2.13.0+cpu
  transformers: 5.27.1
  tokenizers: 0.23.3
