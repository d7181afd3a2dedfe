"""The code of vLLM and transformers that we patch or override is as it was when someone last reviewed it."""

import ast
import importlib.util
import json
import shutil
import tomllib
from importlib.metadata import version
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from scripts.upstream.__main__ import show_diff
from scripts.upstream.source import Sources
from scripts.upstream.watched import PACKAGES, REVIEWED, unreviewed, watched_source
from testbed.server import ROOT
from ultraep_vllm.training import trainer
from ultraep_vllm.training.trainer import SUPPORTED_TRANSFORMERS
from ultraep_vllm.vllm_compat.releases import SUPPORTED_VLLM


def folder_of(package):
    return Path(importlib.util.find_spec(package).origin).parents[1]


@pytest.mark.parametrize("package", PACKAGES)
def test_the_installed_release_has_been_reviewed(package):
    assert unreviewed(package, folder_of(package)) == [], (
        f"{package} {version(package)} changed these. Follow docs/development/upgrading.md."
    )


@pytest.mark.parametrize("package", PACKAGES)
def test_every_watched_name_has_a_source(package):
    assert [name for name, source in watched_source(package, folder_of(package)).items() if not source] == []


def test_every_private_name_that_the_plugin_uses_is_watched():
    private = set()
    for path in (ROOT / "ultraep_vllm/plugin").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Attribute) and ast.unparse(node.value) not in ("self", "super()"):
                private.add(node.attr)
            elif isinstance(node, ast.ImportFrom):
                private.update(alias.name for alias in node.names)
    private = {name for name in private if name.startswith("_") and not name.startswith("__")}
    private -= {"_replace"}  # This is a public method of a named tuple.
    watched = json.loads(REVIEWED.read_text())["vllm"]["digests"]
    assert private - {entry.replace(":", ".").rpartition(".")[2] for entry in watched} == set()


@pytest.mark.parametrize(("package", "supported"), [("vllm", SUPPORTED_VLLM), ("transformers", SUPPORTED_TRANSFORMERS)])
def test_the_requirements_admit_only_the_minor_releases_that_were_reviewed(package, supported):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    requirements = map(Requirement, project["dependencies"] + project["optional-dependencies"]["trainer"])
    specifiers = [requirement.specifier for requirement in requirements if requirement.name == package]
    minors = (f"{major}.{minor}" for major in range(10) for minor in range(100))
    admitted = {minor for minor in minors if all(f"{minor}.99" in specifier for specifier in specifiers)}
    reviewed = json.loads(REVIEWED.read_text())[package]["releases"].split()
    assert admitted == {release.rpartition(".")[0] for release in reviewed} == set(supported)


def test_the_trainer_refuses_another_transformers(monkeypatch):
    monkeypatch.setattr(trainer.transformers, "__version__", "5.18.0")
    with pytest.raises(RuntimeError, match=r"install transformers==5\.27"):
        trainer.Trainer()


def test_a_change_under_a_private_override_fails_the_review_and_shows_in_the_diff(tmp_path, capsys):
    installed = folder_of("transformers")
    (tmp_path / "transformers").mkdir()
    shutil.copy(installed / "transformers/__init__.py", tmp_path / "transformers")
    source = (installed / "transformers/trainer.py").read_text()
    head, signature, body = source.partition("    def _clip_grad_norm(")
    body = body.replace("\n", "\n        self.clipped = True\n", 1)
    (tmp_path / "transformers/trainer.py").write_text(head + signature + body)
    assert unreviewed("transformers", tmp_path) == ["transformers.trainer:Trainer._clip_grad_norm"]
    show_diff("transformers", str(installed), str(tmp_path))
    assert "\n+    self.clipped = True\n" in capsys.readouterr().out


def test_a_name_is_found_through_imports_and_base_classes(tmp_path):
    (tmp_path / "theirs").mkdir()
    (tmp_path / "theirs/__init__.py").write_text("from .layers import Layer")
    (tmp_path / "theirs/layers.py").write_text("from theirs import base\nclass Layer(base.Base): ...")
    method = "@staticmethod\ndef run(self):\n    self.size = 1\n"
    (tmp_path / "theirs/base.py").write_text("class Base:\n" + "".join(f"  {line}\n" for line in method.splitlines()))
    texts = [Sources(tmp_path).text_of(f"theirs:Layer.{name}") for name in ("run", "size", "absent")]
    assert texts == [method, "self.size = 1\n", ""]
