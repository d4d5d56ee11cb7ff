"""Each kind of growth gets its cause, holder and rate; each look-alike gets nothing."""

import sys
from importlib.util import find_spec

import pytest

from lightning_guard import MemoryTracker
from tests.checks.memory import programs
from tests.support import Case, quiet_trainer

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs fork, /proc and glibc")

OBJECTS, GRAPH = "retained_objects", "retained_graph"
TREES_MB = 10 if sys.version_info >= (3, 11) else 12.7  # objects are larger on Python 3.10
LEAKS = {
    # program: cause, process, phase, holder, MB per epoch
    "global_list": (OBJECTS, "main", "train", "programs.REGISTRY: list of 40 tensors", 10),
    "closure": (OBJECTS, "main", "validation", "<closure history>", 10),
    "class_attribute": (OBJECTS, "main", "train", "Recorder.everything: dict of 40 arrays", 10),
    "callback_attribute": (OBJECTS, "main", "validation", "Gallery.images['validation']", 10),
    "metric_never_reset": (OBJECTS, "main", "validation", "module.scores.value", 10),
    "hook_added_every_step": (OBJECTS, "main", "train", "module.head._forward_hooks", 10),
    "growing_tensor": (OBJECTS, "main", "train", "module.bank", 10),
    "running_total_with_graph": (GRAPH, "main", "train", "module.total", 10),
    "slices_that_pin_their_storage": (OBJECTS, "main", "train", "module.kept", 10),
    "rows_of_one_batch": (OBJECTS, "main", "train", "module.kept: list of 4,000 tensors", 10),
    "small_python_objects": (OBJECTS, "main", "train", "module.kept", 11),
    "cycling_iterator": (OBJECTS, "main", "train", "module.frames", 10),
    "generator_local": (OBJECTS, "main", "train", ".backlog", None),
    "leak_beside_a_bounded_buffer": (OBJECTS, "main", "train", "module.kept", 10),
    "leak_beside_a_sawtooth": (OBJECTS, "main", "train", "module.history", 10),
    "leak_beside_a_buffer_made_once": (OBJECTS, "main", "train", "module.kept", 10),
    "bound_beyond_memory": (OBJECTS, "main", "train", "module.kept: deque", 10),
    "validation_iterator_allocates": (OBJECTS, "main", "validation", "val_dataloader.dataset", 10),
    "cache_with_random_keys": (OBJECTS, "main", "train", "train_dataloader.dataset.cache", 10),
    "one_long_epoch": (OBJECTS, "main", "train", "module.kept", 250),
    "late_leak": (OBJECTS, "main", "train", "module.kept", None),
    "native_beside_an_innocent_list": ("native", "main", "train", None, 10),
    "images_of_unseen_size": (OBJECTS, "main", "train", "module.kept: list of 40 Images", 10),
    "few_fat_records_among_many": (OBJECTS, "main", "train", "dataset.records", 10),
    "fat_records_at_the_front_in_a_worker": (OBJECTS, "worker", "train", "dataset.records", None),
    "native_beside_fat_records_that_rest": ("native", "main", "train", None, 10),
    "items_of_many_objects": (OBJECTS, "main", "train", "module.kept: list of 40 dicts", TREES_MB),
    "registry_beside_an_innocent_list": (OBJECTS, "main", "train", "plain_data.OPEN", 10),
    "unreachable_cycles": (OBJECTS, "main", "train", None, 80),
    "native_mappings": ("native", "main", "train", None, 20),
    "fragmentation": ("fragmentation", "main", "train", None, 36),
    "files_kept_open": ("open_files", "main", "train", "dataset.kept", None),
    "descriptors_lost_in_a_worker": ("open_files", "worker", "train", None, None),
    "spawned_worker": (OBJECTS, "worker", "train", "train_dataloader.dataset.kept", 10),
    "forkserver_worker": (OBJECTS, "worker", "train", "train_dataloader.dataset.kept", 10),
    "second_validation_loader_in_workers": (OBJECTS, "worker", "validation", "loader[1]", 10),
    "combined_loaders": (OBJECTS, "worker", "train", "train_dataloader[1].dataset.kept", 10),
    "endless_worker": (OBJECTS, "worker", "train", "train_dataloader.dataset.kept", None),
    "native_in_a_worker": ("native", "worker", "train", None, 20),
    "copied_anew_each_epoch": ("copy_on_write", "worker", "train", "dataset.records", None),
    "own_loop": (OBJECTS, "main", "validation", "module.kept", 10),
    "own_loop_with_new_trackers": (OBJECTS, "main", "validation", "module.kept", 10),
    "one_trainer_resumed_with_workers": (OBJECTS, "worker", "train", "dataset.kept", 10),
    "repeated_test": (OBJECTS, "main", "test", "module.kept", 10),
    "repeated_predict": (OBJECTS, "main", "predict", "module.kept", 10),
}
HEALTHY = [
    "warm_up_of_three_epochs",
    "one_off_jumps",
    "floats_for_a_plot",
    "buffer_that_fills_over_epochs",
    "long_fill_of_a_deque",
    "ring_with_a_capacity",
    "list_capped_by_hand",
    "preallocated_array",
    "preallocated_slots",
    "cache_fills_in_a_long_epoch",
    "cache_fills_over_short_epochs",
    "each_worker_caches_the_dataset",
    "small_lru_cache",
    "handmade_lru_cache",
    "shuffle_buffer",
    "outputs_cleared_after_a_long_epoch",
    "sawtooth_in_step_with_the_readings",
    "predictions_that_lightning_returns",
    "cycles_that_python_collects",
    "batches_of_any_size",
    "workers_that_start_afresh",
    "reloaded_loaders",
    "healthy_own_loop",
]


def run_case(case, accelerator, **limits):
    truth, module, data, trainer_options = case.load()
    if limits:
        limit = "max_steps" if "max_steps" in trainer_options else "max_epochs"
        trainer_options[limit] = limits[limit]
    tracker = MemoryTracker()
    quiet_trainer(tracker, accelerator=accelerator, **trainer_options).fit(module, **data)
    return truth, tracker.findings


def assert_matches(finding, causes, process, phases, holder, megabytes):
    evidence = finding.evidence
    assert finding.cause in causes, finding
    assert evidence["process"] == process, finding
    assert finding.phase in phases, finding
    assert holder in evidence["holder"] if holder else evidence["holder"] is None, finding
    if megabytes:
        assert evidence["bytes_per_epoch"] == pytest.approx(megabytes * 1e6, rel=0.25), finding


@pytest.mark.parametrize("case", Case.all("memory", healthy=False), ids=str)
def test_a_faulty_case_gets_one_finding_by_the_fourth_epoch(case, isolate, accelerator):
    truth, findings = isolate(run_case, case, accelerator, max_epochs=4, max_steps=800)
    (finding,) = findings
    assert finding.global_step <= 800
    assert all(text in finding.summary for text in truth.get("says", ()))
    holder = truth.get("holder", finding.evidence["holder"])
    if accelerator == "cpu":
        case.assert_as_pinned(finding)
        wanted = (truth.get(key, ["train"]) for key in ("cause", "process", "phase"))
        assert_matches(finding, *wanted, holder, truth.get("mb_per_epoch"))
    else:  # what a step keeps is on the device there
        assert (holder or "") in (finding.evidence["holder"] or "")


@pytest.mark.parametrize("case", Case.all("memory", healthy=True), ids=str)
def test_a_healthy_case_ends_with_no_finding_standing(case, isolate, accelerator):
    truth, findings = isolate(run_case, case, accelerator)
    causes = [finding.cause for finding in findings]
    assert causes == (["retained_objects", "resolved"] if truth.get("withdrawn") else [])


@pytest.mark.parametrize("name", LEAKS)
def test_a_leak_gets_one_right_finding(name, isolate):
    findings = isolate(getattr(programs, name))
    assert len(findings) == 1, [finding.summary for finding in findings]
    cause, process, phase, holder, megabytes = LEAKS[name]
    assert_matches(findings[0], [cause], process, [phase], holder, megabytes)


def test_figures_are_found_where_the_library_keeps_them(isolate):
    if find_spec("matplotlib") is None:
        pytest.skip("needs matplotlib")
    (finding,) = isolate(programs.unclosed_figures)
    assert_matches(finding, [OBJECTS], "main", ["validation"], "Gcf.figs: OrderedDict of 4", 10.5)
    assert "plt.close" in finding.hint


def native_beside_a_large_dataset():
    records = [{"id": index} for index in range(500_000)]
    train = programs.loader(
        10, lambda *args: programs.lose(2_000_000), workers=1, attributes={"records": records}
    )
    return programs.fit(train=train)


def test_native_says_how_far_the_search_got(isolate):
    (finding,) = isolate(native_beside_a_large_dataset)
    search, path = finding.evidence["search"], "train_dataloader.dataset.records"
    assert finding.cause == "native"
    assert 0.01 < search["partial"][path] < 0.5  # all of it would cost the worker 100 MB
    assert search["objects"] > search["partial"][path] * 500_000
    assert f"% of {path}" in finding.evidence["facts"]["Searched"]


@pytest.mark.parametrize("name", HEALTHY)
def test_a_look_alike_gets_no_finding(name, isolate):
    assert [str(finding) for finding in isolate(getattr(programs, name))] == []
