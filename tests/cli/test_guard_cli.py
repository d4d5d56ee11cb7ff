import inspect
import pickle
from itertools import permutations
from pathlib import Path

import docstring_parser
import lightning as L
import pytest
import yaml
from lightning.pytorch.callbacks import ModelSummary

from lightning_guard import AnomalyLocator, GradientMeanCheck, Guard, GuardCLI, MemoryTracker
from tests.cli.models import QUIET, Model, build, config, refusal, run, settings, take_rows
from tests.support import alarms, quiet_trainer

FLAGS = [
    "--guard.anomaly.on_finding=skip",
    "--guard.memory=false",
    "--guard.clipping=false",
    "--guard.anomaly.ignore=[spike]",
]


def flagged():
    anomaly = AnomalyLocator(on_finding="skip", ignore=["spike"])
    return settings(Guard(anomaly=anomaly, memory=False, clipping=False))


def test_no_flag_gives_the_default_guard_once():
    cli = build()
    assert settings(cli.guard) == settings(Guard())
    assert cli.trainer.callbacks.count(cli.guard) == 1


@pytest.mark.parametrize("flags", [FLAGS, FLAGS[::-1], [p for f in FLAGS for p in f.split("=")]])
def test_flags(flags):
    assert settings(build(*flags).guard) == flagged()


def test_flags_and_files_combine_in_any_order():
    sources = [
        config("a.yaml", guard={"anomaly": {"patience": 3}, "memory": {"on_finding": "stop"}}),
        config("b.yaml", guard={"anomaly": {"rerun": False}, "gradient": False}),
        "--guard.memory=false",
        "--guard.gradient.every_n_steps=5",
    ]
    parser = build().parser
    first, *others = (parser.parse_args(order).guard for order in permutations(sources))
    assert all(other == first for other in others)
    anomaly = AnomalyLocator(patience=3, rerun=False)
    expected = Guard(anomaly=anomaly, gradient=False, memory=False)
    assert settings(build(*sources).guard) == settings(expected)


def test_a_part_comes_back_with_its_options():
    off = config("off.yaml", guard={"memory": False})
    guard = build("--guard.memory.on_finding=stop", off, "--guard.memory=true").guard
    assert guard.memory.on_finding == "stop"


def test_a_file_appends_to_a_list():
    more = config("more.yaml", guard={"memory": {"ignore+": ["native"]}})
    guard = build("--guard.memory.ignore=[open_files]", more, "--guard.memory.ignore+=near_limit")
    assert guard.guard.memory.ignore == ("open_files", "native", "near_limit")


def test_every_source_of_settings(monkeypatch):
    anomaly = {"on_finding": "skip", "ignore": ["spike"]}
    section = {"anomaly": anomaly, "memory": False, "clipping": False}
    Path("section.yaml").write_text(yaml.safe_dump(section))
    config("defaults.yaml", guard=section)
    dotted = {"guard.anomaly.on_finding": "skip", "guard.memory": False}
    clis = [
        GuardCLI(Model, args={"guard": section}, run=False),
        build("--guard=section.yaml"),
        build(parser_kwargs={"default_config_files": ["defaults.yaml"]}),
        build(config("dotted.yaml", **dotted), *FLAGS[2:]),
        build(f"--guard.anomaly={anomaly}", *FLAGS[1:3]),
        run(config("outer.yaml", test={"guard": section}), "test"),
    ]
    monkeypatch.setenv("PL_GUARD__MEMORY", "false")
    monkeypatch.setenv("PL_GUARD__ANOMALY__ON_FINDING", "skip")
    clis.append(build(*FLAGS[2:], parser_kwargs={"default_env": True}))
    assert [settings(cli.guard) for cli in clis] == [flagged()] * len(clis)


@pytest.mark.parametrize("subcommand", [[], ["test"]])
@pytest.mark.parametrize("flag", ["--print_config", "--print_config=skip_default"])
def test_print_config_round_trips(capsys, subcommand, flag):
    def printed(*args):
        with pytest.raises(SystemExit, match="0"):
            build(*subcommand, *args, flag, run=bool(subcommand))
        return capsys.readouterr().out

    text = printed(*FLAGS, "--guard.gradient.split_batch=tests.cli.models.take_rows")
    Path("printed.yaml").write_text(text)
    assert printed("--config=printed.yaml") == text
    expected = flagged()
    expected["gradient"]["split_batch"] = take_rows
    assert (
        settings(build(*subcommand, "-c", "printed.yaml", run=bool(subcommand)).guard) == expected
    )


def test_help_explains_every_option(capsys):
    with pytest.raises(SystemExit, match="0"):
        build("--help")
    text = "".join(capsys.readouterr().out.split())
    parts = {"anomaly": AnomalyLocator, "gradient": GradientMeanCheck, "memory": MemoryTracker}
    for name, kind in parts.items():
        described = {p.arg_name: p.description for p in docstring_parser.parse(kind.__doc__).params}
        for option in inspect.signature(kind).parameters:
            assert f"--guard.{name}.{option}" in text
            assert "".join(described[option].split()) in text
    assert "--guard.clipping{true,false}Make`gradient_clip_val`" in text


@pytest.mark.parametrize(
    ("key", "value", "words"),
    [
        ("anomaly.on_finding", "skipp", ["skipp", "raise", "stop", "warn"]),
        ("anomaly.ignore", ["spik"], ["spik", "overflow", "bad_input"]),
        ("anomaly.patience", 0, ["guard.anomaly", "patience", "at least 1"]),
        ("memory", "flase", ["guard.memory", "flase", "true, false"]),
        ("memory", None, ["guard.memory", "empty"]),
        ("memory", {"on_findng": "stop"}, ["on_findng", "on_finding, ignore"]),
        ("update", {"on_findng": "stop"}, ["on_findng", "on_finding, ignore"]),
        ("notify", "nowhere.tell", ["notify", "nowhere.tell", "cannot be imported"]),
        ("memroy", False, ["memroy"]),
    ],
)
def test_a_mistake_is_named_with_the_valid_choices(capsys, key, value, words):
    flag = f"--guard.{key}={'null' if value is None else value}"
    for source in (flag, config("bad.yaml", guard={key: value})):
        message = refusal(capsys, source)
        assert all(word in message for word in words), message


@pytest.mark.parametrize("section", [None, False, ["memory"]])
def test_a_section_that_is_no_mapping_is_refused(capsys, section):
    assert "guard" in refusal(capsys, config("bad.yaml", guard=section))


def test_a_run_saves_its_settings_and_resumes_with_them():
    checkpointing = "--trainer.enable_checkpointing=true"
    first = run("fit", *FLAGS, "--model.bad_row=5", "--trainer.limit_val_batches=0", checkpointing)
    assert first.guard.anomaly.skipped_batches == 1
    assert [finding.cause for finding in alarms(first.guard.findings)] == ["bad_input"]
    Path("config.yaml").rename("saved.yaml")
    path = first.trainer.checkpoint_callback.best_model_path
    second = run("fit", "-c", "saved.yaml", f"--ckpt_path={path}", "--trainer.max_epochs=2")
    assert settings(second.guard) == flagged()
    assert second.guard.anomaly.skipped_batches == 2


def test_notify_survives_a_saved_config_and_the_flag_in_a_report_silences_it(heard):
    flags = "--guard.anomaly.on_finding=skip", "--model.bad_row=5", "--trainer.limit_val_batches=0"
    run("fit", *flags, "--guard.notify=tests.cli.models.hear")
    Path("config.yaml").rename("saved.yaml")
    run("fit", "-c", "saved.yaml", save_config_callback=None)
    assert [finding.cause for finding in heard] == ["bad_input"] * 2
    assert alarms(run("fit", "-c", "saved.yaml", heard[0].evidence["silence"]).guard.findings) == []


def test_a_subclass_with_its_own_constructor_arguments_and_links():
    class Custom(GuardCLI):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, save_config_callback=None, **kwargs)

        def add_arguments_to_parser(self, parser):
            parser.add_lightning_class_args(ModelSummary, "summary")
            parser.link_arguments("trainer.max_epochs", "guard.anomaly.patience")
            parser.set_defaults({"guard.memory": False, "guard.anomaly.on_finding": "skip"})

    cli = build("--trainer.max_epochs=7", "--guard.anomaly={rerun: false}", cli=Custom)
    anomaly = AnomalyLocator(on_finding="skip", patience=7, rerun=False)
    assert settings(cli.guard) == settings(Guard(anomaly=anomaly, memory=False))
    assert [type(callback) for callback in cli.trainer.callbacks] == [Guard, ModelSummary]
    assert build("--guard.memory=true", cli=Custom).guard.memory is not None


def test_each_further_trainer_gets_one_new_guard():
    cli = build("--trainer.callbacks=ModelSummary", save_config_callback=None)
    first, trainer = cli.guard, cli.instantiate_trainer()
    assert [type(callback) for callback in trainer.callbacks] == [ModelSummary, Guard]
    assert trainer.callbacks[1] is cli.guard is not first
    assert cli.instantiate_trainer(callbacks=None).callbacks == [cli.guard]


def test_the_parser_survives_the_pickling_that_ddp_spawn_does():
    parser = pickle.loads(pickle.dumps(build().parser))
    assert parser.parse_args(["--guard.memory=false"]).guard.memory.enabled is False


def test_two_guards_get_our_message(capsys):
    assert "two Guard" in refusal(capsys, "--trainer.callbacks+=lightning_guard.Guard")
    assert "two Guard" in refusal(capsys, trainer_defaults=QUIET | {"callbacks": Guard()})
    with pytest.raises(ValueError, match="two Guard"):
        quiet_trainer(Guard(), Guard()).fit(Model())


def test_it_takes_a_trainer_factory():
    def make_trainer(callbacks: list[L.Callback] | None = None) -> L.Trainer:
        return quiet_trainer(*callbacks)

    cli = build(trainer_class=make_trainer, trainer_defaults={})
    assert cli.guard in cli.trainer.callbacks
