# rollout check configs/think_then_answer.yaml
# rollout generate configs/think_then_answer.yaml --prompts QUESTIONS.jsonl --output runs/think
model: HuggingFaceTB/SmolLM2-135M-Instruct
budget: 160
group_size: 8
constraint:
  type: think_then_answer
  delimiter: "####"
  separator: " "
  answer: {type: regex, pattern: "-?[0-9]{1,9}"}
