# Extraction: a CSV file of texts in, one JSON object a text out, scored against the expected object.
#
#   rollout generate configs/extraction.yaml --output runs/extraction   # from the repository's root
model: HuggingFaceTB/SmolLM2-135M-Instruct
prompts: configs/extraction_texts.csv
columns: {answer: expected}
prompt_template:
  - role: user
    content: |-
      Text: {{ text }}

      Give the name, age and city of the person in the text, as JSON.
schema:
  type: object
  properties:
    name: {type: string, maxLength: 40}
    age: {type: integer, minimum: 0, maximum: 120}
    city: {type: string, maxLength: 40}
  required: [name, age, city]
  additionalProperties: false
budget: 48
group_size: 4
rewards: [json_match]
