"""While a CUDA graph is being recorded nothing runs, and a sync is an error."""

from contextlib import contextmanager

import torch

from lightning_guard import Guard
from tests.checks.anomaly.programs import Model, make_loader, plain_loss
from tests.hosts.loop import programs as loops
from tests.simulated_device import on_simulated_device
from tests.support import quiet_trainer


@contextmanager
def capturing(simulated, syncs):
    backend, before = getattr(torch, simulated.device.type), simulated.syncs + simulated.waits
    backend.is_current_stream_capturing = lambda: True
    yield
    backend.is_current_stream_capturing = lambda: False
    syncs.append(simulated.syncs + simulated.waits - before)


def test_a_loop_can_capture_its_iteration():
    def scenario(simulated):
        model, guard, syncs = loops.network().to(simulated.device), Guard(gradient=False), []
        optimizer, loss_of = torch.optim.SGD(model.parameters(), 0.01), loops.regression(model)
        batches = [[part.to(simulated.device) for part in batch] for batch in loops.loader()]
        with guard.watch(model, optimizer) as watch:
            loops.train(watch, loss_of, optimizer, batches)
            with capturing(simulated, syncs):
                loops.train(watch, loss_of, optimizer, batches[:1])
        return syncs, [finding.summary for finding in guard.findings]

    syncs, (note,) = on_simulated_device(scenario)
    assert (syncs, "CUDA graph" in note) == ([0], True)


def test_a_manual_step_can_capture_its_update():
    def scenario(simulated):
        class Capturing(Model):
            automatic_optimization = False

            def training_step(self, batch, batch_idx):
                with capturing(simulated, syncs):
                    self.optimizers().zero_grad()
                    self.manual_backward(plain_loss(self, *batch))
                    self.optimizers().step()

        syncs, guard = [], Guard(gradient=False, update=False)
        trainer = quiet_trainer(guard, **simulated.trainer_options())
        trainer.fit(Capturing(optimizer=torch.optim.SGD), make_loader(3))
        return syncs, guard.findings

    assert on_simulated_device(scenario) == ([0, 0, 0], [])
