import json
import signal

import pytest

from tests.connectors.dumps import samples


def test_wordle_needs_no_flag(rollstream, rollouts, tmp_path):
    path = rollouts / "verifiers_wordle_results.jsonl"
    done = rollstream("run --op grpo_advantage --json --out -", path)
    *rows, ledger = map(json.loads, done.stdout.splitlines())
    assert [row["eid"]["task"] for row in rows] == [task for task in range(5) for _ in range(3)]
    assert (ledger["emitted"], ledger["dropped"]) == (15, {})
    assert "warning" not in done.stderr


def test_trl_goes_through_its_own_formula_to_parquet_and_back(rollstream, tmp_path):
    samples.trl(tmp_path / "run", True)
    rollstream("run run --group-size 2 --op grpo_advantage:preset=trl --out kept.parquet")
    first = json.loads(rollstream("run kept.parquet --out -").stdout.splitlines()[0])
    assert first["advantage"] == pytest.approx(0.5 / (0.5**0.5 + 1e-4), abs=1e-12)


@pytest.mark.parametrize(
    ("row", "hint"),
    [
        ({"prompt": "p", "completion": "c", "a": 1.0, "advantage": 0.0}, "each counts once"),
        ({"eid": {"task": 0, "suffix": ""}, "reward": 1}, "add --map batch=COLUMN"),
    ],
)
def test_only_trls_repeats_need_no_fix(rollstream, tmp_path, row, hint):
    samples.write(tmp_path / "twice.jsonl", [row | {"step": step} for step in (1, 2)])
    assert hint in rollstream("run twice.jsonl").stderr


def test_format_is_a_flag_and_a_key(rollstream, tmp_path):
    (tmp_path / "job.toml").write_text('format = "skyrl"')
    assert "'input_prompt'" in rollstream("run rows.jsonl --config job.toml", status=1).stderr
    rollstream("run rows.jsonl --config job.toml --format rollstream")


def test_a_followed_folder_is_read_until_a_signal(start, tmp_path):
    (tmp_path / "live").mkdir()
    process = start("run live --follow --group-size 2 --out - --json")
    for step in (1, 2):
        samples.write(tmp_path / f"live/{step}.jsonl", [{"batch": step, "task": 0}] * 2)
        rows = [json.loads(process.stdout.readline()) for _ in range(2)]
        assert [row["eid"]["batch"] for row in rows] == [step, step]
    process.send_signal(signal.SIGINT)
    out, _ = process.communicate(timeout=60)
    assert (process.returncode, json.loads(out)["emitted"]) == (130, 4)


def test_a_mapped_metric_keeps_its_letter_case(rollstream, tmp_path):
    (tmp_path / "job.toml").write_text('[map]\n"Info.Trial" = "run"')
    done = rollstream("run rows.jsonl --map Metrics.F1=reward --config job.toml --out -")
    row = json.loads(done.stdout.splitlines()[0])
    assert (row["metrics"], row["info"]) == ({"accuracy": 0, "F1": 0}, {"Trial": 0})


def test_a_field_that_is_mapped_twice_is_refused(rollstream):
    assert "task=A+B" in rollstream("run rows.jsonl --map task=run --map Task=x", status=2).stderr
    rollstream("run rows.jsonl --map task=run --map task=run")


def test_a_training_step_that_is_taken_for_a_turn_is_pointed_out(rollstream, tmp_path):
    samples.write(tmp_path / "run/7.jsonl", [{"task": "a", "step": 7, "reward": 1}] * 2)
    assert "use --map batch=step" in rollstream("run run --map batch=@step").stderr
    done = rollstream("run run --map batch=step --json")
    assert (json.loads(done.stdout)["emitted"], "warning" in done.stderr) == (2, False)
