# One function call a prompt, scored against the accepted arguments.
#
#   rollout generate configs/function_calls.yaml --prompts CALLS.jsonl --output runs/calls
#
# A row has a `prompt` that describes the function, a `schema` for {"name": ..., "arguments": ...}, and
# `accepted_arguments` as the Berkeley Function Calling Leaderboard lists them: {"base": [10], "unit": ["cm", ""]}.
# For rows with one right call, in a column called `answer`, use the reward call_match.
model: HuggingFaceTB/SmolLM2-135M-Instruct
budget: 128
group_size: 8
rewards: [arguments_match]
