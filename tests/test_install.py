"""The package as users get it: from a wheel or a git URL, and run outside the checkout."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import PERSON

ROOT = Path(__file__).parent.parent


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_generates(source, model_folder, tmp_path):
    def run(*command, **options):
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, **{"check": True} | options)

    shutil.copytree(
        ROOT, tmp_path / "copy", ignore=shutil.ignore_patterns(".*", "__pycache__", "build", "runs", "*.egg-info")
    )
    if source == "wheel":
        run(sys.executable, "-m", "build", "--outdir", "dist", "copy")
        (requirement,) = tmp_path.glob("dist/*.whl")
    else:
        for command in ("init", "add .", "-c user.name=test -c user.email=test@example.invalid commit -m copy"):
            run("git", "-C", "copy", *command.split())
        requirement = f"git+{(tmp_path / 'copy').as_uri()}"
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", "site", str(requirement))

    rows = [{"id": name, "prompt": "a", "schema": PERSON, "budget": n} for name, n in (("tight", 2), ("fine", 30))]
    (tmp_path / "prompts.jsonl").write_text("\n".join(map(json.dumps, rows)))
    env = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    assert str(tmp_path) in run(sys.executable, "-c", "import rollout; print(rollout.__file__)", env=env).stdout
    flags = ["--model", model_folder, "--prompts", "prompts.jsonl", "--output", "run"]
    done = run(tmp_path / "site/bin/rollout", "generate", *flags, env=env, check=False)
    assert "task tight: budget 2 is below the" in done.stderr
    assert (done.returncode, "1 (100.0%)" in done.stdout) == (1, True)
