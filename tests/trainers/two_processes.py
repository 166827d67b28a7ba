"""One rank of test_trl.py's run with two processes."""

import sys

import torch
import toy
from support import PERSON

import trainer_hooks.trl as hooks
from rollout import JsonSchema

kind, model, folder = sys.argv[1:]
config = toy.config(
    kind, folder, per_device_train_batch_size=2, gradient_accumulation_steps=2, num_generations=8, beta=0.1
)
trainer = getattr(hooks, f"{kind}Trainer")(
    model,
    lambda completions, **_: [float(len(text)) for text in completions],
    config,
    toy.dataset(),
    constraint=JsonSchema(PERSON),
)
before = trainer.model.lm_head.weight.detach().clone()
trainer.train()
found = {
    "processes": trainer.accelerator.num_processes,
    "weights": trainer.model.state_dict(),
    "moved": not torch.equal(before, trainer.model.lm_head.weight),
    "gaps": toy.logged(trainer, "rollout/sequence_log_ratio_max"),
    "prompts": [t.token_ids[: t.prompt_length].tolist() for t in trainer.trajectories],
    "texts": [t.text for t in trainer.trajectories],
}
torch.save(found, f"{folder}/rank{trainer.accelerator.process_index}.pt")
torch.distributed.destroy_process_group()
