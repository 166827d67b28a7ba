# GSM8K: free reasoning, then "#### " and a number. The reasoning is closed in time for the number.
#
#   rollout generate configs/think_then_answer.yaml --limit 16 --output runs/gsm8k
#   rollout generate configs/think_then_answer.yaml --prompts QUESTIONS.jsonl --output runs/own
#
# A row has a `question`, and an `answer` that is a number or ends in "#### " and one.
model: HuggingFaceTB/SmolLM2-135M-Instruct
prompts: openai/gsm8k
subset: main
prompt_template:
  - role: system
    content: "Solve the problem step by step. End with #### and the number."
  - role: user
    content: "{{ question }}"
constraint:
  type: think_then_answer
  delimiter: "####"
  separator: " "
  answer: {type: regex, pattern: "-?[0-9]{1,9}"}
budget: 192
group_size: 8
rewards: [numeric_match]
