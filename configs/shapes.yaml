# Grounding: the boxes of the shapes in each image of a WebDataset shard.
#
#   python scripts/make_shapes.py shapes.tar
#   rollout generate configs/shapes.yaml --output runs/shapes
#   rollout evaluate configs/shapes.yaml
model: HuggingFaceTB/SmolVLM-256M-Instruct
prompts: shapes.tar
prompt_template: "Find every circle, square and triangle. Give each one's box as JSON, on a grid of 1000 by 1000."
longest_side: 512
# One tile, of 64 placeholders. By default, the processor enlarges each image and cuts it into up to 17.
processor_kwargs: {do_image_splitting: false, size: {longest_edge: 512}}
constraint: {type: boxes, labels: [circle, square, triangle], min_boxes: 1, max_boxes: 3}
budget: 96
group_size: 4
rewards: [rollout.grounding:iou_reward]
