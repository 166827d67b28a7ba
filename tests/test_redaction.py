import pytest

from rollout.redaction import redacted, redacted_config


@pytest.mark.parametrize(
    "value",
    [
        "http://me:hunter2@host/v1",
        "http://me:a/b@hunter2@host",
        "me:hunter2@host:8000",
        "Max retries exceeded with url: /v1?a=1&sig=hunter2 (refused)",
        "sent {'Authorization': 'Bearer hunter2', 'x-api-key': 'hunter2'} with api_key=hunter2",
        {"apiKey": "hunter2", "auth": ["me", "hunter2"], "env": {"AWS_ACCESS_KEY_ID": "hunter2"}},
        {"pip": ["git+https://hunter2@host/x", {"HF_TOKEN": "hunter2"}], "flags": ["--api-key", "hunter2"]},
    ],
)
def test_secrets_are_taken_out(value):
    assert "hunter2" not in str(redacted(value))


def test_what_decides_the_samples_is_kept():
    options = {"tokenizer": "owner/name@v1", "end_token_ids": [2], "max_step_tokens": 9}
    config = {"server": "http://host:8000/v1", "backend_options": options, "schema": {"key": "?a=b"}}
    assert redacted_config(config) == config
