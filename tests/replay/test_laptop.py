"""`replay` and `place` without what only Linux has."""

import json
import subprocess
import sys
import tomllib
from pathlib import Path

import numba
from packaging.requirements import Requirement

from tests.replay.test_commands import GRANITE
from ultraep_vllm.replay.progress import showing_compilation

LINUX_PACKAGES = {"vllm", "triton", "cuda-bindings", "nvidia-ml-py"}
# torch and numba tell systems apart by name, so they are imported before Linux's own modules go.
WITHOUT_LINUX = """
import mmap, os, sys
sys.modules.update(dict.fromkeys(["vllm", "triton", "cuda", "pynvml", "aiconfigurator_core", "scipy", "accelerate"]))
import numba, torch
sys.modules.update(dict.fromkeys(["fcntl", "resource", "pwd", "termios"]))
del mmap.MAP_PRIVATE, mmap.MAP_SHARED, os.sched_getaffinity, os.fchmod, os.fork
from ultraep_vllm.cli.main import main
trace, output = sys.argv[1:]
flags = [trace, "--ranks", "8", "--model", "granite-1b"]
sys.exit(main(["place", *flags, "-o", output]) or main(["replay", *flags, "--tokens", "65536", "--json"]))
"""


def test_only_linux_installs_what_serves():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    requirements = [Requirement(line) for line in project["dependencies"]]
    for platform, expected in (("linux", LINUX_PACKAGES), ("darwin", set()), ("win32", set())):
        names = {
            found.name
            for found in requirements
            if not found.marker or found.marker.evaluate({"sys_platform": platform})
        }
        assert names & LINUX_PACKAGES == expected


def test_both_commands_give_the_same_without_it(replay, tmp_path):
    command = [sys.executable, "-c", WITHOUT_LINUX, GRANITE, tmp_path / "placement.json"]
    policies = json.loads(subprocess.check_output(command))["policies"]
    assert policies == replay(GRANITE, "--ranks", 8, "--model", "granite-1b", "--tokens", 65536)["policies"]
    assert policies["ultraep"]["planned_share"] > 0
    assert len(json.loads((tmp_path / "placement.json").read_text())["home"]) == 24


def test_compiling_is_announced_once(capsys):
    add = numba.njit(lambda value: value + 1)
    with showing_compilation():
        assert (add(1), add(1.5)) == (2, 2.5)
    assert capsys.readouterr().err.count("Compiling") == 1
    with showing_compilation():
        assert add(2) == 3
    assert capsys.readouterr().err == ""
