from lightning_guard import Finding
from lightning_guard.findings import terminal

REPORT = """\
lightning_guard error: anomaly/domain
  `log` returned -inf.

  When      train, epoch 1, batch 7, stage forward
  Where     log in module criterion
            /project/model.py:12
                11 | p = x.softmax(1)
            >   12 | return p.log()
  Samples   at positions 3, 5 in the batch
  Operands  input = 0
  Fix       Use log_softmax.
  Silence   AnomalyLocator(ignore=["domain"])"""


def test_the_whole_report():
    source = {"first_line": 11, "lines": ["\tp = x.softmax(1)", "\treturn p.log()"]}
    finding = Finding(
        check="anomaly",
        severity="error",
        cause="domain",
        stage="forward",
        phase="train",
        epoch=1,
        batch_idx=7,
        samples=[5, 3],
        module="criterion",
        op="log",
        file="/project/model.py",
        line=12,
        summary="`log` returned -inf.",
        hint="Use log_softmax.",
        evidence={"source": source, "facts": {"Operands": "input = 0"}},
    )
    assert str(finding) == REPORT


def test_a_users_text_stays_text_and_a_log_file_stays_plain(capsys):
    path = "/" + "long/" * 40 + "model.py"
    fields = {"module": "[bold]head[/bold] :smile:\x1b[2J", "file": path, "line": 3}
    terminal.show(Finding(check="anomaly", severity="error", cause="domain", summary="", **fields))
    output = capsys.readouterr().err
    assert r"[bold]head[/bold] :smile:\x1b[2J" in output
    assert f"{path}:3\n" in output
    assert "\x1b" not in output
