"""LIGHTNING_GUARD, through the installed entry points and a real Trainer."""

import os
import pickle
import subprocess
import sys
import warnings
from importlib.metadata import entry_points
from pathlib import Path

import lightning as L
import pytest
import pytorch_lightning as pl
import torch
import yaml
from lightning.pytorch.callbacks import ModelSummary
from lightning.pytorch.tuner import Tuner

from lightning_guard import AnomalyLocator, ExactAccumulation, Guard, GuardError, read_findings
from lightning_guard.cli import variable
from tests.cli.models import QUIET, LegacyModel, Model, build, settings
from tests.support import ROOT, alarms, assert_identical, quiet_trainer, run_state

pytestmark = pytest.mark.filterwarnings("ignore:lightning_guard warning")

SKIPPING = (
    "# Überwachung\nguard:\n  anomaly:\n    on_finding: skip\n    max_bundle_mb: 1e-3\n"
    "  memory: off\n"
)
SECTION = yaml.safe_load(SKIPPING)["guard"]
TRAIN_ONLY = QUIET | {"limit_val_batches": 0}


@pytest.fixture(autouse=True)
def switched_on(monkeypatch):
    monkeypatch.setenv("LIGHTNING_GUARD", "1")
    monkeypatch.setenv("PWD", os.getcwd())
    variable._say_once.cache_clear()


def guards(callbacks):
    return [callback for callback in callbacks if isinstance(callback, Guard)]


def guard_for(value):
    os.environ["LIGHTNING_GUARD"] = value
    (guard,) = quiet_trainer().callbacks
    return guard


def skipping():
    anomaly = AnomalyLocator(on_finding="skip", max_bundle_mb=0.001)
    return settings(Guard(anomaly=anomaly, memory=False))


@pytest.mark.parametrize(("package", "model"), [(L, Model), (pl, LegacyModel)])
@pytest.mark.parametrize("barebones", [False, True])
def test_a_trainer_of_either_namespace_is_guarded(package, model, barebones):
    with pytest.raises(GuardError, match="bad_input"):
        package.Trainer(**TRAIN_ONLY, barebones=barebones).fit(model(bad_row=5))


@pytest.mark.parametrize("value", ["", "0", " 0 ", "False", "off"])
def test_off(monkeypatch, value):
    monkeypatch.setenv("LIGHTNING_GUARD", value)
    assert quiet_trainer().callbacks == []


def test_unset_it_imports_no_other_package(monkeypatch):
    monkeypatch.delenv("LIGHTNING_GUARD")
    groups = ("lightning.pytorch", "pytorch_lightning", "lightning.fabric", "lightning_fabric")
    names = [entry_points(group=f"{g}.callbacks_factory")["lightning_guard"].value for g in groups]
    code = (
        "import pkgutil, sys; before = set(sys.modules)\n"
        f"assert [pkgutil.resolve_name(name)() for name in {names}] == [[]] * 4\n"
        "print(*sys.modules.keys() - before)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    others = [name for name in loaded if name.partition(".")[0] not in sys.stdlib_module_names]
    assert {name.partition(".")[0] for name in others} == {"lightning_guard"}
    assert len(others) <= 6


def test_a_switch_a_preset_and_flags():
    assert settings(guard_for("true ")) == settings(Guard())
    with warnings.catch_warnings():
        warnings.simplefilter("error", DeprecationWarning)
        preset = guard_for("long_run")
    assert settings(preset) == settings(build(f"--config={ROOT}/configs/long_run.yaml").guard)
    flagged = guard_for("-c long_run --guard.anomaly.patience 3")
    assert (flagged.anomaly.on_finding, flagged.anomaly.patience) == ("skip", 3)


@pytest.mark.parametrize(
    "content",
    [
        SKIPPING.replace("\n", "\r\n").encode("utf-8-sig"),
        SKIPPING.replace("\n", "\r\n").encode("utf-16"),
        yaml.safe_dump(SECTION).encode(),
        yaml.safe_dump({f"guard.{key}": value for key, value in SECTION.items()}).encode(),
        yaml.safe_dump({"fit": {"guard": SECTION}, "test": {"ckpt_path": "best"}}).encode(),
    ],
    ids=["bom", "utf-16", "section alone", "dotted", "subcommands"],
)
def test_a_file_as_people_save_it(content):
    Path("my guard.yaml").write_bytes(content)
    assert settings(guard_for("my guard.yaml")) == skipping()


def test_a_whole_config_of_the_release_gives_its_section_and_says_so_once(capsys):
    for _ in range(2):
        guard = guard_for(f"{ROOT}/tests/formats/v1/guard_cli.yaml")
    assert (guard.anomaly.on_finding, guard.gradient.batch_sizes) == ("skip", (2, 4))
    assert capsys.readouterr().err.count("and not `seed_everything:`, `trainer:`") == 1


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (None, "neither a preset .cpu, cuda, everyday, long_run.* Looked for .*mine"),
        (b"", "no `guard:` section"),
        (b"trainer: {max_epochs: 1}", "no `guard:` section"),
        (b"guard:\n\tmemory: false", "line 2"),
        (b"# caf\xe9\nguard: {}", "UTF-8"),
        (b"guard: {clipping: false}\nmemory: false", "indent"),
        (b"fit: {guard: {memory: false}}\ntest: {guard: {}}", "several"),
        (b"guard: {anomaly: {on_finding: skipp}}", "'skip', 'rollback'"),
        (b"guard: {notify: nowhere.tell}", "cannot be imported"),
    ],
)
def test_a_wrong_value_is_explained(content, words):
    if content is not None:
        Path("mine").write_bytes(content)
    with pytest.raises(ValueError, match=f"(?s)LIGHTNING_GUARD=mine.*{words}.*takes 0, 1"):
        guard_for("mine")


def test_a_relative_path_outlasts_changes_of_directory(monkeypatch):
    Path("guard.yaml").write_text(SKIPPING, "utf-8")
    Path("outputs").mkdir()
    os.chdir("outputs")
    assert settings(guard_for("guard.yaml")) == skipping()
    Path("guard.yaml").write_text("guard: {}")
    assert settings(quiet_trainer().callbacks[0]) == skipping()
    with pytest.raises(ValueError, match=r"could be .* or .*outputs"):
        guard_for("guard.yaml")


def test_notify_and_the_silence_line_in_a_file(heard):
    section = {"anomaly": {"on_finding": "skip"}, "notify": "tests.cli.models.hear"}
    Path("guard.yaml").write_text(yaml.safe_dump({"guard": section}))
    os.environ["LIGHTNING_GUARD"] = "guard.yaml"
    L.Trainer(**TRAIN_ONLY).fit(Model(bad_row=5))
    (finding,) = heard
    Path("guard.yaml").write_text(finding.evidence["silence"].partition(" in a YAML file")[0])
    assert guard_for("guard.yaml").anomaly.ignore == ("bad_input",)


@pytest.mark.parametrize("make", [lambda locator: Guard(anomaly=locator), lambda locator: locator])
@pytest.mark.parametrize("way", ["argument", "configure_callbacks", "appended"])
def test_what_the_code_passes_wins(capsys, make, way):
    own, model = make(AnomalyLocator(on_finding="skip")), Model(bad_row=5)
    trainer = L.Trainer(**TRAIN_ONLY, callbacks=[own] if way == "argument" else None)
    if way == "argument":
        assert trainer.callbacks == [own]
    elif way == "appended":
        trainer.callbacks.append(own)
    else:
        model.configure_callbacks = lambda: own
    trainer.fit(model)
    assert trainer.callbacks == [own]
    assert [finding.severity for finding in alarms(read_findings("."))] == ["warning"]
    assert capsys.readouterr().err.count(f"keeps its own {type(own).__name__}") == 1


def test_guard_cli_wins():
    cli = build("--guard.memory=false")
    assert guards(cli.trainer.callbacks) == [cli.guard]


def test_accumulation_is_made_exact_once():
    os.environ["LIGHTNING_GUARD"] = "--guard.exact_accumulation=true"
    trainer = quiet_trainer(ExactAccumulation(), accumulate_grad_batches=2)
    trainer.fit(Model())
    assert (trainer.global_step, len(guards(trainer.callbacks))) == (2, 1)


def test_a_list_for_several_trainers_never_holds_two_guards_and_is_given_back():
    callbacks = [summary := ModelSummary(0)]
    first, second = (L.Trainer(**TRAIN_ONLY, callbacks=callbacks) for _ in range(2))
    third = L.Trainer(**TRAIN_ONLY, callbacks=first.callbacks)
    assert len(guards(callbacks)) == 1
    for trainer in (third, second, first):
        assert len(guards(trainer.callbacks)) == 1
        with pytest.raises(GuardError):
            trainer.fit(Model(bad_row=5))
    assert callbacks == [summary]
    (fresh,) = guards(L.Trainer(**TRAIN_ONLY, callbacks=callbacks).callbacks)
    assert fresh.findings == []


def test_tuning_fitting_and_resuming_give_the_same_run(monkeypatch):
    def script(root):
        L.seed_everything(0, verbose=False)
        model, trainer = Model(), quiet_trainer(default_root_dir=root)
        Tuner(trainer).lr_find(model, num_training=3, update_attr=False)
        trainer.fit(model)
        trainer.save_checkpoint(f"{root}.ckpt")
        return resumed(f"{root}.ckpt")

    def resumed(path):
        trainer = quiet_trainer(max_epochs=2)
        trainer.fit(Model(), ckpt_path=path)
        return run_state(trainer)

    guarded = script("guarded")
    assert list(torch.load("guarded.ckpt", weights_only=True)["callbacks"]) == ["Guard"]
    monkeypatch.delenv("LIGHTNING_GUARD")
    assert_identical(guarded, script("plain"))
    with pytest.warns(UserWarning, match="add the following callbacks"):
        assert_identical(resumed("guarded.ckpt")["module"], guarded["module"])


def test_it_survives_the_pickling_that_ddp_spawn_does():
    os.environ["LIGHTNING_GUARD"] = "long_run"
    trainer = pickle.loads(pickle.dumps(quiet_trainer(ModelSummary(0), limit_val_batches=0)))
    trainer.fit(Model(bad_row=5))
    (finding,) = alarms(trainer.callbacks[1].findings)
    assert "LIGHTNING_GUARD" in finding.evidence["silence"]


def test_fabric_is_told_what_to_do_instead(capsys):
    L.Fabric(accelerator="cpu")
    assert "Guard().watch(" in capsys.readouterr().err


def test_flags_with_a_space_in_a_path_serve_a_second_trainer_too(tmp_path):
    (file := tmp_path / "my runs" / "guard.yaml").parent.mkdir()
    file.write_text(SKIPPING, encoding="utf-8")
    assert settings(guard_for(f"--config '{file}'")) == skipping()
    assert settings(*quiet_trainer().callbacks) == skipping()


def test_a_key_that_a_file_has_twice_is_refused(tmp_path):
    (file := tmp_path / "guard.yaml").write_text(SKIPPING + "  anomaly: false\n", encoding="utf-8")
    with pytest.raises(ValueError, match=r"`guard\.anomaly` twice, in lines 3 and 7"):
        guard_for(str(file))
