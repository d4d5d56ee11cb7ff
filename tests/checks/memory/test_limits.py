"""Limits are found, forecast and acted on. The cgroups here are stand-in folders."""

import ctypes
import json
import os
import signal
import struct
import sys
import time
import warnings
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from lightning_guard import GuardError, MemoryTracker, read_findings
from lightning_guard.checks.memory.limits.forecast import forecasts
from lightning_guard.checks.memory.messages import _outlook
from lightning_guard.checks.memory.sample import schedule as watch
from lightning_guard.checks.memory.verdict import MemoryVerdict
from lightning_guard.compat import limits, os_counters
from lightning_guard.compat.devices import DeviceMemory, device_memory
from tests.checks.memory.programs import MB, Model, endless, fit, keep, loader, nothing
from tests.support import quiet_trainer

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs fork, /proc and glibc")

V1 = ("4:memory:/job/step", "cgroup cgroup rw,memory", "memory.limit_in_bytes")
V2 = ("0::/job/step", "cgroup2 cgroup2 rw", "memory.max")


def stand_in_cgroup(folder, version, limit, used, cached=0):
    """Make a cgroup whose parent has the limit, and return what stands for /proc/self."""
    line, mount, limit_file = version
    job, proc = folder / "cgroup" / "job", folder / "proc"
    (job / "step").mkdir(parents=True)
    proc.mkdir()
    (proc / "cgroup").write_text(f"1:cpu:/\n{line}\n")
    (proc / "mountinfo").write_text(f"40 36 0:36 / {folder / 'cgroup'} rw - {mount}\n")
    (job / "step" / limit_file).write_text("max" if version is V2 else str(2**63 - 4096))
    (job / limit_file).write_text(str(limit))
    for level in (job, job / "step"):
        (level / ("memory.current" if version is V2 else "memory.usage_in_bytes")).write_text(
            str(used)
        )
        prefix = "" if version is V2 else "total_"
        (level / "memory.stat").write_text(f"anon 1\n{prefix}inactive_file {cached}\n")
    return proc


def confine(room):
    """Give this process a stand-in cgroup that follows its real use."""
    resident = os_counters.footprint(os.getpid()).resident
    limits.PROC_SELF = stand_in_cgroup(Path.cwd(), V2, resident + room, resident)
    read = limits.read_file

    def read_live(path):
        is_usage = path.name == "memory.current"
        return b"%d" % os_counters.footprint(os.getpid()).resident if is_usage else read(path)

    limits.read_file = read_live


@pytest.mark.parametrize("version", [V1, V2], ids=["v1", "v2"])
def test_an_ancestors_limit_binds_and_cached_files_are_free(version, tmp_path, monkeypatch):
    proc = stand_in_cgroup(tmp_path, version, limit=900 * MB, used=500 * MB, cached=200 * MB)
    monkeypatch.setattr(limits, "PROC_SELF", proc)
    (usage,) = (u for u in (read() for read in limits.find_limits()) if "cgroup" in u.name)
    assert (usage.size, usage.room) == (900 * MB, 600 * MB)


def test_memory_high_binds_before_memory_max(tmp_path, monkeypatch):
    proc = stand_in_cgroup(tmp_path, V2, limit=900 * MB, used=500 * MB)
    (tmp_path / "cgroup/job/memory.high").write_text("max\n")
    (tmp_path / "cgroup/job/step/memory.high").write_text(f"{600 * MB}\n")
    monkeypatch.setattr(limits, "PROC_SELF", proc)
    usages = (read() for read in limits.find_limits())
    found = {u.name: (u.room, u.throttles) for u in usages if "cgroup" in u.name}
    assert found == {
        "the cgroup's memory.high": (100 * MB, True),
        "the cgroup's memory limit": (400 * MB, False),
    }


@pytest.mark.parametrize("status", [0, -1])
def test_macos_is_asked_for_the_physical_footprint(monkeypatch, status):
    @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_void_p)
    def proc_pid_rusage(pid, flavor, buffer):
        ctypes.memmove(buffer, struct.pack("16x10Q", *range(1, 11)), 96)  # it is the eighth
        return status

    monkeypatch.setattr(os_counters, "HAS_PROC", False)
    monkeypatch.setattr(os_counters, "_proc_pid_rusage", lambda: proc_pid_rusage)
    sizes = os_counters.footprint(os.getpid()).resident, os_counters.pages(os.getpid()).private
    assert sizes == (8, 8) if status == 0 else min(sizes) > MB


def test_without_cgroups_the_machine_is_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "PROC_SELF", tmp_path)
    names = {read().name for read in limits.find_limits()}
    assert {"the machine's memory", "/dev/shm", "the open-file limit"} <= names
    assert not any("cgroup" in name for name in names)


def forecast_in_a_cgroup(max_epochs):
    confine(room=300 * MB)
    with pytest.raises(GuardError) as error:
        fit(Model(keep), tracker=MemoryTracker(on_finding="raise"), max_epochs=max_epochs)
    return error.value.finding


@pytest.mark.parametrize(("max_epochs", "finishes"), [(15, True), (50, False), (-1, None)])
def test_the_forecast_says_whether_the_run_finishes(isolate, max_epochs, finishes):
    evidence = isolate(forecast_in_a_cgroup, max_epochs).evidence
    assert evidence["limit"] == "the cgroup's memory limit"
    assert evidence["room_bytes"] == pytest.approx(250 * MB, abs=30 * MB)
    assert evidence["finishes_first"] is finishes
    assert evidence["bytes_per_step"] == pytest.approx(MB, rel=0.05)


def run_into(limit, phase="train", **options):
    """Leak so fast that the limit comes before any trend is clear."""
    import resource

    habit = partial(keep, size=4 * MB)
    if limit == "cgroup":
        confine(room=200 * MB)
    elif limit == "address space":
        size = os_counters.footprint(os.getpid()).mapped + 600 * MB
        resource.setrlimit(resource.RLIMIT_AS, (size, size))
    else:
        size = os_counters.open_files(os.getpid()) + 150
        resource.setrlimit(resource.RLIMIT_NOFILE, (size, size))
        habit = lambda self: self.kept.append(open(os.devnull))  # noqa: E731, SIM115
    tracker = MemoryTracker(on_finding="stop")
    model = Model(habit) if phase == "train" else Model(nothing, habit)
    trainer = quiet_trainer(tracker, max_epochs=9, limit_train_batches=200, **options)
    trainer.fit(model, endless(), loader(200 if phase == "validation" else 1))
    saved = torch.load(tracker.findings[0].evidence["checkpoint"], weights_only=True)
    is_current = torch.equal(saved["state_dict"]["head.bias"], model.head.bias)
    return tracker.findings, is_current, len(model.kept), trainer.min_epochs


@pytest.mark.parametrize("limit", ["cgroup", "address space", "files"])
def test_stop_saves_a_checkpoint_before_the_limit(isolate, limit):
    (finding,), is_current, kept, min_epochs = isolate(run_into, limit, min_epochs=5)
    assert (finding.cause, finding.severity) == ("near_limit", "error")
    assert finding.evidence["room_files" if limit == "files" else "room_bytes"] > 0
    assert "module.kept" in finding.evidence["facts"]["Largest"]
    assert is_current
    assert 20 < kept == finding.global_step
    assert min_epochs == 5


def test_stop_cuts_short_a_validation_that_would_not_fit(isolate):
    (finding,), is_current, kept, _ = isolate(run_into, "cgroup", "validation")
    assert (finding.cause, finding.phase) == ("near_limit", "validation")
    assert is_current
    assert kept < 50


def jumps_each_epoch():
    confine(room=330 * MB)
    model = Model(lambda self: self.global_step % 10 or keep(self, size=120 * MB))
    return fit(model, tracker=MemoryTracker(on_finding="stop")), len(model.kept)


def test_a_jump_that_would_not_fit_again_is_near_the_limit(isolate):
    (finding,), jumps = isolate(jumps_each_epoch)
    assert (finding.cause, jumps) == ("near_limit", 2)


def small_shared_memory():
    limits._shared_memory = lambda: limits.Usage(
        "/dev/shm", "shared", "shm", 64 * MB, os_counters.shared_segments()
    )

    class Keeper(Model):
        def training_step(self, batch, batch_idx):
            self.kept.append(batch)
            return super().training_step(batch, batch_idx)

    train = torch.utils.data.DataLoader(torch.zeros(200, MB // 4), num_workers=1)
    return fit(Keeper(), train, tracker=MemoryTracker(on_finding="stop"))


def test_shared_memory_is_a_limit_even_for_batches_never_read(isolate):
    (finding,) = isolate(small_shared_memory)
    assert (finding.cause, finding.evidence["limit"]) == ("near_limit", "/dev/shm")
    assert finding.global_step < 64


def device_that_fills():
    model = Model()
    watch.device_memory = lambda device: DeviceMemory(model.global_step * 2 * MB, None, 200 * MB)
    return fit(model, tracker=MemoryTracker(on_finding="warn"), max_epochs=10)


def test_device_counters_are_judged_against_the_devices_limit(isolate):
    growth, near = isolate(device_that_fills)
    assert (growth.cause, growth.evidence["process"]) == ("native", "device")
    assert growth.evidence["bytes_per_epoch"] == 20 * MB
    assert (growth.evidence["limit_bytes"], growth.evidence["room_bytes"]) == (200 * MB, 120 * MB)
    assert (near.cause, near.evidence["process"]) == ("near_limit", "device")
    assert growth.summary in near.evidence["facts"].values()


@pytest.mark.parametrize(("left", "words"), [(5, "finishes first."), (0, "reached its last step.")])
def test_only_a_run_with_steps_left_is_told_that_it_finishes_first(left, words):
    usage = limits.Usage("the limit", "memory", None, 1000 * MB, 100 * MB)
    verdict = MemoryVerdict(
        cause="native", process="main", per_second={"memory": MB}, usages=[usage], seconds_left=left
    )
    assert _outlook(forecasts(verdict, [])[0], verdict).endswith(words)


def device_with_a_peak(before_backward, in_backward, old_peak=0):
    """Leak 1 MB a step on a 1 GB device. `None` stands for a device with no peak counter."""

    class Stepping(Model):
        live, peak = 100 * MB, old_peak * MB

        def training_step(self, batch, batch_idx):
            self.live += MB + before_backward * MB
            return super().training_step(batch, batch_idx)

        def on_after_backward(self):
            self.peak = max(self.peak, self.live + (in_backward or 0) * MB)
            self.live -= before_backward * MB

    model = Stepping()
    watch.device_memory = lambda device: DeviceMemory(
        model.live, None, 1000 * MB, None if in_backward is None else model.peak
    )
    with pytest.raises(GuardError) as error:
        fit(model, tracker=MemoryTracker(on_finding="raise"), max_epochs=30)
    return error.value.finding


@pytest.mark.parametrize(
    ("options", "room", "finishes"),
    [
        ((500, 260), 100, False),
        ((760, None), 100, False),
        ((100, 60), 700, True),
        ((100, 60, 990), 760, None),  # the counter stems from before the run
    ],
)
def test_a_devices_room_is_what_is_left_at_the_steps_peak(isolate, options, room, finishes):
    finding = isolate(device_with_a_peak, *options)
    assert finding.evidence["room_bytes"] == room * MB
    assert finding.evidence["finishes_first"] is finishes
    assert "at a step's peak" in finding.evidence["facts"]["Forecast"]


def test_a_device_that_is_full_only_at_the_peak_is_near_its_limit_in_time(isolate):
    finding = isolate(device_with_a_peak, 500, 375)
    assert finding.cause == "near_limit"
    assert 15 < finding.global_step < 25  # the 26th step would not fit


def test_what_others_take_of_a_device_is_not_room(monkeypatch):
    counters = {
        "memory_allocated": 10,
        "memory_reserved": 30,
        "max_memory_allocated": 25,
        "get_device_properties": SimpleNamespace(total_memory=100),
        "mem_get_info": (50, 100),
    }
    backend = SimpleNamespace(**{name: lambda _, n=n: n for name, n in counters.items()})
    monkeypatch.setattr(torch, "cuda", backend)
    assert device_memory(torch.device("cuda")) == (10, 30, 80, 25)
    backend.get_per_process_memory_fraction = lambda _: 0.5
    assert device_memory(torch.device("cuda")).limit == 50


def fail(kind):
    def die(self, index):
        if index == 20:
            time.sleep(0.3)  # until the batches before it have arrived
            os.kill(os.getpid(), signal.SIGKILL)

    def fail_late(self):
        if self.global_step == 5:
            raise {"device": torch.OutOfMemoryError, "other": ValueError}[kind]("no")

    model, train = (
        (Model(), loader(40, die, workers=1)) if kind == "worker" else (Model(fail_late), None)
    )
    with pytest.raises((RuntimeError, ValueError)) as error:
        fit(model, train)
    return error.exconly()


@pytest.mark.parametrize("kind", ["worker", "device", "other"])
def test_an_error_about_memory_gets_the_last_readings(isolate, kind):
    text = isolate(fail, kind)
    assert ("in the main process" in text and "the machine's memory" in text) == (kind != "other")
    assert ("in 1 worker" in text) == (kind == "worker")


def on_two_ranks(policy, leaking, broken=None):
    class Replica(Model):
        def on_train_start(self):
            if self.global_rank == broken:
                watch.device_memory = None

        def teardown(self, stage):
            self.note("teardown")

        def note(self, how):
            Path(f"rank{self.global_rank}.json").write_text(json.dumps([how, self.global_step]))

    class Witness(MemoryTracker):
        def on_train_epoch_end(self, trainer, module):
            try:
                super().on_train_epoch_end(trainer, module)
            except GuardError:
                module.note("GuardError")
                trainer.strategy.barrier()  # the launcher kills the others once one has failed
                raise

    if broken is not None:
        warnings.simplefilter("ignore")
    model = Replica(lambda self: self.global_rank not in leaking or keep(self))
    tracker = Witness(on_finding=policy)
    trainer = quiet_trainer(tracker, strategy="ddp_fork", devices=2, max_epochs=6)
    try:
        trainer.fit(model, loader(20), loader(4))
    except torch.multiprocessing.ProcessRaisedException:
        assert policy == "raise"
    endings = [json.loads(Path(f"rank{rank}.json").read_text()) for rank in range(2)]
    return read_findings("."), endings, tracker.findings


@pytest.mark.parametrize(("policy", "ending"), [("raise", "GuardError"), ("stop", "teardown")])
def test_a_leak_on_one_rank_names_it_and_ends_both(isolate, tmp_path, policy, ending):
    (finding,), endings, returned = isolate(on_two_ranks, policy, leaking=[1])
    assert (finding.rank, finding.cause) == (1, "retained_objects")
    assert finding.summary.startswith("On rank 1: ")
    assert endings == [[ending, 40]] * 2
    assert returned == [finding]
    assert (tmp_path / "guard" / "memory-stop.ckpt").exists() == (policy == "stop")


def test_the_forecast_counts_both_ranks(isolate):
    (finding,), endings, _ = isolate(on_two_ranks, "warn", leaking=[0, 1])
    evidence = finding.evidence
    assert evidence["facts"]["Ranks"] == "The same on ranks 0, 1."
    assert evidence["ranks_sharing_limit"] == 2
    assert evidence["epochs_to_limit"] == pytest.approx(evidence["room_bytes"] / (20 * MB), rel=0.2)
    assert endings == [["teardown", 60]] * 2


def test_a_tracker_that_fails_on_one_rank_is_off_on_both(isolate):
    findings, endings, _ = isolate(on_two_ranks, "stop", leaking=[1], broken=0)
    assert [(f.cause, f.rank) for f in findings] == [("not_checked", 0)]
    assert endings == [["teardown", 60]] * 2
