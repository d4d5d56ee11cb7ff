import json
import pickle

import numpy as np
import pytest
import torch

from lightning_guard import Finding, GuardError, GuardWarning, read_findings
from lightning_guard.findings.store import append_finding


def finding(summary="It broke.", **fields):
    return Finding(check="anomaly", severity="error", cause="domain", summary=summary, **fields)


def refuse(constant):
    raise AssertionError(f"{constant} is not strict JSON")


def test_lines_are_strict_json_and_read_back_whole(tmp_path):
    evidence = {"worst": float("nan"), "sizes": torch.tensor([1, 2]), "scale": np.float32("inf")}
    written = [finding("línea\u2028\n", samples=[3, 1], evidence=evidence), finding()]
    for each in written:
        append_finding(tmp_path, each)
    lines = (tmp_path / "guard" / "findings.jsonl").read_text().splitlines()
    record = json.loads(lines[0], parse_constant=refuse)
    assert (record["version"], record["samples"]) == (1, [1, 3])
    assert record["evidence"] == {"worst": "nan", "sizes": [1, 2], "scale": "inf"}
    assert read_findings(tmp_path) == written


def test_a_cut_off_line_loses_nothing_before_or_after_it(tmp_path):
    first, third = finding("first"), finding("third")
    append_finding(tmp_path, first)
    append_finding(tmp_path, finding("second"))
    file = tmp_path / "guard" / "findings.jsonl"
    file.write_bytes(file.read_bytes()[:-30])
    append_finding(tmp_path, third)
    with pytest.warns(GuardWarning, match="line 2"):
        assert read_findings(tmp_path) == [first, third]


def test_a_file_that_an_editor_saved(tmp_path):
    append_finding(tmp_path, written := finding())
    file = tmp_path / "guard" / "findings.jsonl"
    file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n\r\n"))
    assert read_findings(tmp_path) == [written]


def test_a_newer_format_is_an_error(tmp_path):
    (tmp_path / "guard").mkdir()
    (tmp_path / "guard" / "findings.jsonl").write_text('{"version": 2, "what": "else"}\n')
    with pytest.raises(ValueError, match=r"version 2.*Upgrade"):
        read_findings(tmp_path)


def test_a_missing_directory_is_remarked_on(tmp_path):
    with pytest.warns(GuardWarning, match="does not exist"):
        assert read_findings(tmp_path / "typo") == []


def test_a_remote_directory_keeps_earlier_lines(tmp_path):
    written = [finding("first"), finding("second")]
    for each in written:
        append_finding(f"memory://{tmp_path.name}", each)
    assert read_findings(f"memory://{tmp_path.name}") == written


def test_the_error_survives_pickling():
    error = GuardError(finding())
    assert pickle.loads(pickle.dumps(error)).finding == error.finding
