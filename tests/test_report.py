import re
import shutil
from dataclasses import replace

import pytest
from made_up import episode, group, saved
from support import PERSON

from rollout import Choice, InputError, JsonSchema, Regex, RolloutManager, Task
from rollout.cli import main
from rollout.report import write_report
from rollout.report.survey import Survey
from rollout.report.trees import Grower
from rollout.runs import RunWriter

MARKUP = '</script></span><img src=x onerror="document.title=1">{{ 7*7 }} &amp; \' "'


def leaves(node, before=()):
    """Each sample's tokens, from the root to where it ends."""
    tokens = [*before, *node.tokens]
    yield from ((sample, tokens) for samples in node.ends.values() for sample in samples)
    for child in node.children:
        yield from leaves(child, tokens)


def test_a_tree_holds_each_sample_and_each_prefix_once(manager, tokenizer):
    tasks = [Task("a", JsonSchema(PERSON), 24), Task("b", Choice(["日本語", "日本人", "ü"]), 20)]
    for result in manager.stream([*tasks, Task("c", Regex("a+", exact_length=True), 4)], 12, seed=0):
        drawn = Grower(tokenizer).group(result, "")
        paths = dict(leaves(drawn.tree))
        assert drawn.prompt == result.task.prompt
        assert drawn.size == len({tuple(t.completion_ids[: n + 1]) for t in result.group for n in range(24)})
        for t in result.group:
            tokens, own = paths[t.sample], slice(t.prompt_length, None)
            assert "".join(token.text for token in tokens[:-1]) == t.text
            assert [token.kind == "sampled" for token in tokens] == t.loss_mask[own].tolist()
            assert [token.logprob for token in tokens] == pytest.approx(t.logprobs[own], abs=1e-4)
            assert any(token.takeover for token in tokens) or t.finish_reason == "stop"


def test_the_mark_is_where_the_budget_left_only_the_ending(manager, tokenizer):
    (result,) = manager.stream([Task("a", Regex("[!-&]*;"), 6)], 30, seed=0)
    paths = dict(leaves(Grower(tokenizer).group(result, "").tree))
    for t in result.group:
        marked = [(at, token.text) for at, token in enumerate(paths[t.sample]) if token.takeover]
        assert marked == ([(4, ";")] if t.finish_reason == "budget" else [])
    assert len({t.finish_reason for t in result.group}) == 2


def test_an_episode_shows_its_context_between_its_turns(tokenizer):
    result = replace(group(tokenizer, []), group=[episode(tokenizer, ["yes", "no"], 1)])
    ((_, tokens),) = leaves(Grower(tokenizer).group(result, "").tree)
    assert "".join(token.text for token in tokens if token.kind == "sampled") == "yes<|done|>no<|done|>"
    assert ["reply" in token.text for token in tokens if token.kind == "context"] == [True]


def test_the_figures_cover_all_groups_and_the_extremes_are_drawn(tokenizer):
    survey = Survey(20)
    for i in range(300):
        rewards = {7: [-5, -5], 100: [9, 9], 200: [-4, 4], 250: [0, "failed"]}.get(i, [i / 300, 0])
        survey.add(group(tokenizer, rewards, cut=[0] * (i == 299), task_id=str(i)))
    picked = {result.task_id: reason for result, reason in survey.picked()}
    assert len(picked) == 20
    reasons = ["lowest reward", "highest reward", "widest spread", "failed reward", "most cut"]
    assert [picked[i] for i in ("7", "100", "200", "250", "299")] == reasons
    for bars, total in ((survey.reward_bars(), 599), (survey.length_bars(), 600)):
        assert (sum(bar.total for bar in bars), sum(bar.cut for bar in bars)) == (total, 1)


def test_long_and_many_answers_are_shortened(tokenizer, tmp_path):
    long = group(tokenizer, [None] * 40, texts=[f"{i}" + "!" * 3000 for i in range(40)])
    write_report([long] * 50, tmp_path / "a.html", groups=20, tokenizer=tokenizer)
    page = (tmp_path / "a.html").read_text()
    assert re.search(r"… [\d,]+ tokens …", page)
    assert "of 50 groups are drawn" in page
    assert len(page) < 5_000_000


def test_the_command(model, tokenizer, smol, model_folder, tmp_path, capsys):
    manager = RolloutManager.from_pretrained(model, tokenizer=tokenizer)
    manager.generate([Task("a", Regex("[a-z]+"), 5)], 2, seed=0)
    run = saved(manager.recorded(), tmp_path / "run", model=model_folder, backend_options={"header": "sesame"})
    assert (main(["report", str(run)]), main(["report", str(run)])) == (0, 2)
    assert "nothing is overwritten" in capsys.readouterr().err
    assert "sesame" not in (tmp_path / "run.html").read_text()
    write_report(manager, tmp_path / "live.html")
    write_report([], tmp_path / "empty.html", groups=0)
    trees = [re.findall(r'<div class="line">.*', (tmp_path / f"{name}.html").read_text()) for name in ("run", "live")]
    assert trees[0] == trees[1] != []
    with pytest.raises(InputError, match="not sampled with this tokenizer"):
        write_report(run, tmp_path / "other.html", tokenizer=smol)


@pytest.mark.slow
def test_the_page_in_chromium(tokenizer, model_folder, tmp_path):
    from playwright.sync_api import sync_playwright

    if not shutil.which("chromium"):
        pytest.skip("chromium is not on PATH")
    hostile = group(
        tokenizer, [1, "failed"], texts=[MARKUP, "a\0\n"], task_id=MARKUP, prompt=[{"role": "user", "content": MARKUP}]
    )
    hostile.group[:] = [replace(t, rewards={MARKUP: 1}, error=t.error and MARKUP) for t in hostile.group]
    with RunWriter(tmp_path / "run", {"config": {"model": model_folder, "regex": MARKUP}}) as writer:
        writer.add(hostile)
        low = group(tokenizer, [0, 0.5, 0], cut=[2], texts=["yes no", "yes yes", "no"], task_id="low")
        writer.add(replace(low, index=1))
        writer.add(replace(group(tokenizer, [None], task_id="none"), index=2))
        writer.add_failure("lost \ud800", MARKUP)
    write_report(tmp_path / "run", tmp_path / "a.html")

    flags = "gpu quic background-networking component-update sync".split()  # noqa: SIM905
    with sync_playwright() as playwright:
        arguments = ["--no-first-run", *(f"--disable-{flag}" for flag in flags)]
        page = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=arguments).new_page()
        events = []
        for kind in ("request", "console", "pageerror"):
            page.on(kind, lambda event: events.append(getattr(event, "url", event)))
        page.goto((tmp_path / "a.html").as_uri())

        def shown():
            return page.locator(".group:visible .id").all_text_contents()

        assert page.locator(".tiles strong").all_text_contents()[:4] == ["0.583", "50.0%", "100.0%", "16.7%"]
        assert "1 refused prompts and 1 failed rewards" in page.inner_text(".notice")
        assert (page.locator("img").count(), page.locator("script").count()) == (0, 1)
        answers = [page.locator(".group[open] li").nth(i).locator("span").all_text_contents() for i in (0, 1)]
        assert list(map("".join, answers)) == [MARKUP + "<|done|>", "a␀↵\n<|done|>"]

        assert shown() == [MARKUP, "low", "none"]
        page.locator(".group > summary").last.click()
        page.locator(".group").last.get_by_text("#0", exact=True).wait_for()
        page.get_by_label("Order").select_option("lowest reward")
        assert shown() == ["low", MARKUP, "none"]
        page.get_by_label("Find").fill("YES yes")  # across a branch of the tree
        assert (shown(), page.inner_text("output")) == (["low"], "1 shown")
        page.locator(".group:visible > summary").press("Enter")
        assert page.get_by_text("#2 · reward 0 · cut").is_visible()

        page.get_by_label("Find").fill("")
        page.set_viewport_size({"width": 360, "height": 700})
        assert page.evaluate("document.documentElement.scrollWidth") == 360
        assert events == [(tmp_path / "a.html").as_uri()]
