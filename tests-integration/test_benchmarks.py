"""The benchmarks at toy sizes, so that they keep working. Nothing here looks at a time."""

import json

import pytest

from benchmarks.gpu import runner


def in_this_process(function, *arguments, timeout=None):
    return function(*arguments)


@pytest.mark.parametrize("case", runner.CASES)
def test_a_gpu_case_runs_with_its_peers_on_the_same_tokens(case, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    runner.main([case, "--small", f"--out={tmp_path}", f"--work={tmp_path}"], in_this_process)
    bridge, *peers = json.loads((tmp_path / "results.json").read_text())["cases"][case].values()
    assert [side["error"] for side in (bridge, *peers) if "error" in side] == []
    assert all(peer["tokens"] == bridge["tokens"] for peer in peers)
    assert (tmp_path / "results.md").read_text().count("x |") == 1 + len(peers) > 1
    if case.startswith("qwen"):
        assert bridge["tokens"] == [512] * 4


def test_a_call_that_runs_out_of_time_is_continued(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    arguments, measured = ["qwen3-1.7b", "--small", f"--out={tmp_path}", f"--work={tmp_path}"], []

    def failing(function, *given, timeout):
        if function is runner._measure:
            measured.append(given[1])
            raise MemoryError("too large")
        return function(*given)

    runner.main([*arguments, "--minutes=0"], failing)
    assert "Left for another call: qwen3-1.7b (Bridge)" in capsys.readouterr().out
    for _ in range(2):
        runner.main(arguments, failing)
    assert measured == ["Bridge", "TRL with Liger", "TRL, compiled"]
    assert "failed: MemoryError too large" in (tmp_path / "results.md").read_text()
