"""The official client, and a server on loopback for it."""

import time
from contextlib import contextmanager

import openai
from episodes import saying, scripted
from support import closed

from rollout.serving import Server

ADD = {"type": "function", "function": {"name": "add", "parameters": closed(a={"type": "number"})}}
ASK = [{"role": "user", "content": "the answer is"}]


class Client(openai.OpenAI):
    def say(self, messages=ASK, **options):
        return self.chat.completions.create(model="policy", messages=messages, **options)

    def reward(self, name, value):
        return self.post(f"/episodes/{name}/reward", body={"reward": value}, cast_to=object)

    def episode(self, name):
        return self.get(f"/episodes/{name}", cast_to=object)


@contextmanager
def serving(manager, **options):
    finished = []
    with Server(manager, on_episode=finished.append, **options) as server:
        yield Client(base_url=f"{server.url}/v1", api_key=options.get("api_key", "none"), max_retries=0), finished
    assert len(manager.trie) == 0


def forks(results):
    return [t for result in results for t in result.group]


def until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def tool_loop(client, stream=False, **options):
    messages = list(ASK)
    while True:
        if stream:
            with client.chat.completions.stream(model="policy", messages=messages, tools=[ADD], **options) as events:
                response = events.get_final_completion()
        else:
            response = client.say(messages, tools=[ADD], **options)
        messages.append(message := response.choices[0].message)
        if response.choices[0].finish_reason != "tool_calls":
            return response, messages
        messages += [{"role": "tool", "tool_call_id": call.id, "content": "result"} for call in message.tool_calls]


def reciting(tokenizer, *lines):
    """A manager whose samples are these lines, in order."""
    left = iter(lines)
    return scripted(tokenizer, saying(tokenizer, lambda _: next(left)))


def reply(response, text="more", echo=True):
    """The chat after a first response. Without `echo`, only its visible text is sent back."""
    message = response.choices[0].message
    return [
        *ASK,
        message if echo else {"role": "assistant", "content": message.content},
        {"role": "user", "content": text},
    ]
