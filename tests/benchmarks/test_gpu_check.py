"""The steps of `make gpu-check`, on the CPU and at their smallest."""

from functools import partial

import torch

from benchmarks import faint_bias, gpu_check, reference_speed


def test_without_a_gpu_nothing_is_measured(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert gpu_check.main([]) == 1
    assert "nothing was measured" in capsys.readouterr().out


def test_a_rehearsal_reports_every_step_and_fails_if_time_runs_out(monkeypatch, capsys):
    for module, name, small in (
        (faint_bias, "whole_checks", partial(faint_bias.whole_checks, only=faint_bias.PLAIN)),
        (gpu_check, "decoder_times", partial(gpu_check.decoder_times, scenarios=["greedy"])),
        (reference_speed, "VOCABULARY", 100),
        (gpu_check, "SEEDS", 1),
        (gpu_check, "SECONDS", 0),
        (torch, "set_num_threads", lambda threads: None),
    ):
        monkeypatch.setattr(module, name, small)
    with torch.random.fork_rng(devices=[]):
        assert gpu_check.main(["--device", "cpu"]) == 1
    text = capsys.readouterr().out
    for words in (
        "| `reference.verify` | pass |",
        "| `tilted_verifier(0.005)` | fail |",
        "| `tilted_sampler(0.005)` | 1 of 1 |",
        "| `tilted_sampler(0)` | 0 of 1 |",
        "| plain torch, one draw for each row |",
        "| greedy | pass,",
        "stopped after the 0 s that were left",
    ):
        assert words in text
