"""Results whose texts and rewards a test chooses."""

from dataclasses import replace

import numpy as np

from rollout import FreeText, Result, Task, Trajectory, Turn
from rollout.runs import RunWriter
from rollout.types import Sampling

CHAT = [{"role": "user", "content": "Who?"}]
SHOTS = [*CHAT, {"role": "assistant", "content": "An example."}, *CHAT]
BUDGET = 200


def episode(tokenizer, answers, reward, prompt=SHOTS):
    """The model's answers, with a tool's reply between each two."""
    messages, ids, turns = list(prompt), [], []
    before = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    for answer in answers:
        ids += tokenizer.encode(before)
        own = tokenizer.encode(answer + "<|done|>")
        turns.append(Turn(len(ids), len(ids) + len(own), FreeText(), BUDGET, Sampling(), "stop"))
        ids += own
        messages += [{"role": "assistant", "content": answer}, {"role": "tool", "content": "reply"}]
        before = "\n<|turn|>tool\nreply<|done|>\n<|turn|>assistant\n"
    mask = np.zeros(len(ids), np.int8)
    for turn in turns:
        mask[turn.start : turn.stop] = 1
    failed = reward == "failed"
    return Trajectory(
        *("task", 0, np.array(ids), mask * np.float32(-1), mask, mask.astype(np.int32) - 1, turns[0].start),
        *(answers[-1], "stop", FreeText(), BUDGET, (0, 2), Sampling()),
        reward=None if failed else reward,
        error="reward f failed" if failed else None,
        turns=tuple(turns),
        info={"messages": messages[:-1]},
    )


def group(tokenizer, rewards, cut=(), texts=None, task_id="task", prompt=CHAT):
    """One answer for each reward, which may be None or "failed"."""
    trajectories = [
        replace(
            episode(tokenizer, [texts[i] if texts else str(i)], reward, prompt),
            task_id=task_id,
            sample=i,
            turns=(),
            info={},
            finish_reason="budget" if i in cut else "stop",
        )
        for i, reward in enumerate(rewards)
    ]
    return Result(0, task_id, Task(prompt, None, BUDGET, task_id), trajectories)


def saved(results, folder, **config):
    with RunWriter(folder, {"config": config}) as writer:
        for result in results:
            writer.add(result)
    return folder
