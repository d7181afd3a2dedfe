import pytest

from ultraep_vllm.cli.compare.flags import flags_by_server
from ultraep_vllm.cli.main import main

COMMON = ["--enable-expert-parallel", "--no-enable-prefix-caching"]
COLD = ["--moe-balancer-config.history", "false"]


def test_each_flag_goes_to_the_servers_that_it_is_for():
    words = "-tp 8 --moe_balancer_config.slots=4 --eplb-config.num_redundant_experts 8 --seed -1 -cc.mode 0"
    common = [*COMMON, "-tp", "8", "--seed", "-1", "-cc.mode", "0"]
    eplb = ["--enable-eplb", "--eplb-config.num_redundant_experts", "8"]
    assert flags_by_server(words.split()) == {
        "stock": common,
        "eplb": common + eplb,
        "ultraep": [*common, "--moe-balancer", "ultraep", "--moe_balancer_config.slots=4", *COLD, *eplb],
        "no-ep": ["--no-enable-expert-parallel", *common[1:]],
    }


def test_the_server_without_expert_parallelism_gets_none_of_its_flags():
    words = ["-ep", "--enable_expert_parallel", "--all2all-backend", "deepep_low_latency", "-dp", "8"]
    assert flags_by_server(words)["no-ep"] == ["--no-enable-expert-parallel", "--no-enable-prefix-caching", "-dp", "8"]


def test_the_balancer_adds_only_its_own_flag_unless_the_user_asks_for_eplb():
    assert flags_by_server([])["ultraep"] == [*COMMON, "--moe-balancer", "ultraep", *COLD]


@pytest.mark.parametrize(
    "words", [["--moe-balancer-config", '{"overlap": 0.5}'], ['--moe-balancer-config={"overlap": 0.5}']]
)
def test_settings_in_json_are_kept_and_give_no_head_start(words):
    assert flags_by_server(words)["ultraep"][-2:] == ["--moe-balancer-config", '{"overlap": 0.5, "history": false}']


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("model --port 8000", "drop --port"),
        ("model --nnodes=2", "use Ray"),
        ("model other", "'other' belongs to no flag"),
        ("model --rounds 0", "--rounds must be from 1 to 100"),
        ("model --passes 0", "--passes must be from 1 to 20"),
        ("model --json absent/figures.json", "cannot write absent/figures.json"),
        ("model --config serve.yaml", "would give 'enable_eplb' to all servers"),
    ],
)
def test_refused_before_any_server_starts(words, message, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "serve.yaml").write_bytes(b"\xef\xbb\xbfenable_eplb: true\r\n")
    assert main(["compare", *words.split()]) == 1
    assert message in capsys.readouterr().err


def test_other_commands_still_refuse_unknown_flags(capsys):
    with pytest.raises(SystemExit):
        main(["demo", "--other"])
    assert "unrecognized arguments: --other" in capsys.readouterr().err
