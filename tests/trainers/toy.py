"""A task that a tiny model can learn in seconds: answer each prompt with its own digit."""

import datasets
import trl

from rollout import Regex

CONSTRAINT = Regex(r"answer is \[[0-3]\]!")
ROWS = [{"prompt": word, "digit": str(digit)} for digit, word in enumerate(["yes", "no", "name", "age"])]


def reward(completions, digit, **_):
    return [float(wanted in text) for text, wanted in zip(completions, digit, strict=True)]


def config(kind, folder, **settings):
    defaults = {
        "output_dir": str(folder),
        "per_device_train_batch_size": 8,
        "num_generations": 4,
        "max_completion_length": 20,
        "max_steps": 3,
        "learning_rate": 1e-3,
        "lr_scheduler_type": "constant",
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        "bf16": False,
        "use_cpu": True,
        "beta": 0.0,
    }
    return getattr(trl, f"{kind}Config")(**defaults | settings)


def dataset(rows=ROWS * 8):
    return datasets.Dataset.from_list(rows)


def logged(trainer, name):
    return [entry[name] for entry in trainer.state.log_history if name in entry]
