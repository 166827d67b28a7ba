"""Chat templates, a backend whose policy a test writes, and checks that hold for every episode."""

import copy
import random
import re
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache

import numpy as np
from support import plain_logprobs

from rollout import RolloutManager, Task, Vocabulary
from rollout.agents import Agent
from rollout.backends import Sample

_TOOLS = "{% for tool in tools or [] %}{{ tool.function.name }};{% endfor %}"
_PROMPT = "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"


def _template(content):
    return _TOOLS + "{% for m in messages %}<|turn|>{{ m.role }}\n{{ " + content + " }}<|done|>\n{% endfor %}" + _PROMPT


STRIPS_THINKING = _template("m.content.split('</think>')[-1] if m.role == 'assistant' else m.content")
PADS_HISTORY = _template("('as was said before, ' * 9 if m.role == 'assistant' else '') + m.content")
# Mistral's rules: a call's id has nine characters, and all messages but calls and results alternate.
ALTERNATES = (
    _TOOLS + "{% for m in messages if m.role != 'tool' and not m.tool_calls %}"
    "{% if (m.role == 'user') != (loop.index0 is even) %}{{ raise_exception('roles must alternate') }}{% endif %}"
    "{% endfor %}{% for m in messages %}"
    "{% for id in [m.tool_call_id] if m.role == 'tool' %}{% if id | length != 9 %}{{ raise_exception('bad id') }}"
    "{% endif %}{% endfor %}<|turn|>{{ m.role }}\n{{ '[RESULT]' if m.role == 'tool' }}{{ m.content }}"
    "{% for call in m.tool_calls %}{% if call.id | length != 9 %}{{ raise_exception('bad id') }}{% endif %}"
    "[CALL]{{ call.function | tojson }}{{ call.id }}{% endfor %}<|done|>\n{% endfor %}" + _PROMPT
)


def with_template(tokenizer, template):
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.chat_template = template
    return tokenizer


class Scripted:
    """Draws each token by `policy(request, cursor, tokens, rng)`, and logs every prompt with its sample."""

    length_limit, processor = (100_000, "the test's limit"), None

    def __init__(self, tokenizer, policy):
        self.tokenizer, self.vocabulary, self.version = tokenizer, Vocabulary.from_tokenizer(tokenizer), 0
        self._policy, self.log = policy, []

    @contextmanager
    def session(self, snapshot=False):
        yield self

    def step(self, take):
        return [(request, [self._sample(request, seed) for seed in request.seeds]) for request in iter(take, None)]

    def _sample(self, request, seed):
        cursor, rng = request.constraint.compile(self.vocabulary).start(request.budget), random.Random(seed)
        tokens, choices = [], []
        while not cursor.done:
            choices.append(cursor.mask.count * (cursor.mask.count > 1))
            tokens.append(int(self._policy(request, cursor, tokens, rng)))
            cursor.advance(tokens[-1])
        logprobs = [-rng.random() * bool(count) for count in choices]
        sample = Sample(tokens, logprobs, choices, [self.version] * len(tokens), cursor.finish_reason)
        self.log.append((request.prompt.tolist(), sample))
        return sample

    def update_weights(self, state_dict, version):
        self.version = version

    def cancel(self, request): ...
    def interrupt(self): ...
    def close(self): ...
    def check_sampling(self, sampling): ...


def scripted(tokenizer, policy, **options):
    return RolloutManager(Scripted(tokenizer, policy), **options)


def saying(tokenizer, lines):
    """A policy that writes `lines(prompt text)` in the shortest tokens that the mask allows: not the usual split."""
    vocabulary = Vocabulary.from_tokenizer(tokenizer)

    line = lru_cache(1)(lambda request: lines(tokenizer.decode(request.prompt)).encode())

    def policy(request, cursor, tokens, rng):
        rest = line(request)[len(b"".join(map(vocabulary.spelling, tokens))) :]
        if not rest:
            return vocabulary.end_token_ids[-1]
        fitting = [
            token for token in cursor.mask.ids.tolist() if rest.startswith(vocabulary.spelling(token) or b"\xff")
        ]
        return min(fitting, key=lambda token: 9 if token in vocabulary.end_token_ids else len(vocabulary.tokens[token]))

    return policy


def call_text(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def assert_trained_once_as_sampled(trajectories, log):
    """The turns that the trajectories train on are the backend's samples, each once and after its own prompt."""
    trained = []
    for t in trajectories:
        context = np.ones(len(t.token_ids), bool)
        for turn in t.turns:
            context[turn.start : turn.stop] = False
            own = [array[turn.start : turn.stop].tolist() for array in (t.token_ids, t.logprobs, t.loss_mask)]
            trained.append((t.token_ids[: turn.start].tolist(), *own))
        assert not t.loss_mask[context].any()
        assert not t.logprobs[context].any()
        assert ((t.versions == -1) == context).all()
    sampled = [
        (prompt, s.token_ids, np.float32(s.logprobs).tolist(), [int(n > 0) for n in s.choices]) for prompt, s in log
    ]
    assert sorted(trained) == sorted(sampled)


def assert_true_logprobs(model, tokenizer, t):
    for turn in t.turns:
        alone = replace(t, token_ids=t.token_ids[: turn.stop], prompt_length=turn.start, turns=(), budget=turn.budget)
        expected = plain_logprobs(model, tokenizer, replace(alone, constraint=turn.constraint, sampling=turn.sampling))
        np.testing.assert_allclose(t.logprobs[turn.start : turn.stop], expected[turn.start :], atol=2e-4)


def by_turn(*lines):
    return lambda prompt: lines[len(re.findall(r"assistant(?:\n|<)", prompt)) - 1]


def observations(t):
    return [message["content"] for message in t.info["messages"] if message["role"] == "tool"]


def play(tokenizer, lines, environment, task=None, **options):
    manager = scripted(tokenizer, saying(tokenizer, by_turn(*lines)))
    (group,) = Agent(manager, environment, **options).generate([task or Task("go", budget=900)], seed=0)
    assert_trained_once_as_sampled(group, manager.backend.log)
    assert manager.trie.stats().pinned == 0
    assert len(manager.trie) == len(group)
    return group
