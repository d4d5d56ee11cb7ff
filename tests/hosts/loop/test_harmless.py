"""Healthy loops of many shapes end with the same bits, get no alarm, and keep nothing of ours."""

import copy
import gc
import weakref

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from lightning.fabric.plugins import MixedPrecision
from torch import nn
from torch.optim import lr_scheduler

from lightning_guard import AnomalyLocator, Guard
from tests.hosts.loop.adapter import fabric_of
from tests.hosts.loop.programs import (
    causes,
    loader,
    network,
    regression,
    state_of,
    train,
    watching,
)
from tests.support import assert_identical

LOOPS = {}


def loop(function):
    LOOPS[function.__name__] = function
    return function


@loop
def noise_and_statistics_with_validation(guard):
    model = network(nn.BatchNorm1d(8), nn.Dropout(0.2))
    optimizer = torch.optim.AdamW(model.parameters())
    with watching(guard, model, optimizer) as watch:
        batches = watch.loader(loader(shuffle=True))
        for _ in range(2):
            train(watch, regression(model.train()), optimizer, batches)
            with torch.inference_mode():
                for batch in watch.loader(loader(2, seed=2), "validation"):
                    watch.evaluate(regression(model.eval()), batch)
    return state_of(model, optimizer)


@loop
def one_autocast_around_a_whole_window(guard):
    model = network()
    optimizer, inner = torch.optim.SGD(model.parameters(), 0.1), torch.autocast("cpu")

    def loss_of(batch):
        with inner:
            return regression(model)(batch)

    with watching(guard, model, optimizer) as watch:
        for first, second in zip(loader(), loader(shuffle=True), strict=True):
            with torch.autocast("cpu"):
                loss = (watch.step(loss_of, first) + watch.step(loss_of, second)) / 2
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    return state_of(model)


def with_a_scaler(guard, **options):
    model = network()
    optimizer = torch.optim.Adam(model.parameters(), **options)
    scaler = torch.GradScaler("cpu", init_scale=2.0**18, growth_interval=3)
    with watching(guard, model, optimizer, scaler=scaler) as watch:
        for index, batch in enumerate(loader(24), 1):
            with torch.autocast("cpu", torch.float16):
                loss = watch.step(regression(model), batch)
                loss /= 2
            scaler.scale(loss).backward()
            if index % 2 == 0:
                if index % 4 == 0:
                    scaler.unscale_(optimizer)
                    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
    assert scaler.get_scale() < 2**18
    return state_of(model, optimizer, scaler)


@loop
def scaler_that_overflows_with_accumulation(guard):
    return with_a_scaler(guard)


@loop
def scaler_with_a_fused_optimizer(guard):
    return with_a_scaler(guard, fused=True)


@loop
def gan_whose_losses_are_far_apart(guard):
    generator, critic = network(), nn.Linear(1, 1)
    optimizers = [torch.optim.Adam(each.parameters()) for each in (generator, critic)]

    def critic_loss(batch):
        fake = generator(batch[0]).detach()
        return (F.softplus(critic(fake)) + F.softplus(-critic(batch[1]))).mean() / 1000

    def generator_loss(batch):
        return 1000 * F.softplus(-critic(generator(batch[0]))).mean()

    models = {"generator": generator, "critic": critic}
    with watching(guard, models, optimizers) as watch:
        for index, batch in enumerate(watch.loader(loader(70))):
            turns = [(critic_loss, optimizers[1]), (generator_loss, optimizers[0])]
            for loss_of, optimizer in turns[: 1 + (index > 60)]:
                optimizer.zero_grad()
                watch.step(loss_of, batch).backward()
                optimizer.step()
    return state_of(generator, critic, *optimizers)


@loop
def sparse_and_dense_optimizers_on_one_loss(guard):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(9, 3, sparse=True), nn.Linear(3, 1))
    optimizers = (
        torch.optim.SparseAdam(model[0].parameters()),
        torch.optim.SGD(model[1].parameters(), 0.1),
    )
    with watching(guard, model, optimizers) as watch:
        for batch in torch.randint(9, (8, 4)):
            watch.step(lambda rows: model(rows).square().mean(), batch).backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
    return state_of(model, *optimizers)


@loop
def closure_of_lbfgs(guard):
    model = network()
    optimizer = torch.optim.LBFGS(model.parameters(), lr=0.1, max_iter=3)
    with watching(guard, model, optimizer) as watch:
        for batch in loader(3):

            def closure(batch=batch):
                optimizer.zero_grad()
                loss = watch.step(regression(model), batch)
                loss.backward()
                return loss

            assert optimizer.step(closure).ndim == 0
    return state_of(model)


@loop
def schedulers_made_before_and_inside_the_block(guard):
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with watching(guard, model, optimizer) as watch:
        train(watch, regression(model), optimizer, loader(1))
        scheduler = lr_scheduler.StepLR(optimizer, 1, 0.9)
        train(watch, regression(model), optimizer, loader(1))
        scheduler.step()
    with watching(guard, model, optimizer) as watch:
        scheduler = lr_scheduler.StepLR(optimizer, 1, 0.9)
        train(watch, regression(model), optimizer, loader(1))
        scheduler.step()
    optimizer.step()
    return state_of(model, optimizer, scheduler)


@loop
def state_in_closures_and_in_a_model_that_is_not_handed_over(guard):
    model, other, seen, noise = network(), nn.Linear(1, 1), [], torch.Generator().manual_seed(2)
    optimizer, calls = torch.optim.SGD([*model.parameters(), *other.parameters()], 0.1), 0

    def loss_of(batch, weight):
        nonlocal calls
        calls += 1
        seen.append(len(batch[0]))
        target = batch[1] + torch.randn((), generator=noise)
        return weight * F.mse_loss(other(model(batch[0])), target), calls

    with watching(guard, model, optimizer) as watch:
        for batch in loader():
            watch.step(loss_of, batch, 0.5)[0].backward()
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)
    return [*state_of(model, other), seen, calls]


@loop
def gradients_that_are_assigned(guard):
    model = network()
    optimizer, parameters = torch.optim.SGD(model.parameters(), 0.1), list(model.parameters())
    with watching(guard, model, optimizer) as watch:
        for batch in loader():
            gradients = torch.autograd.grad(watch.step(regression(model), batch), parameters)
            for parameter, gradient in zip(parameters, gradients, strict=True):
                parameter.grad = gradient
            optimizer.step()
    return state_of(model)


@loop
def copies_taken_in_the_block(guard):
    model = network()
    optimizer, scaler = torch.optim.Adam(model.parameters()), torch.GradScaler("cpu")
    with watching(guard, model, optimizer, scaler=scaler) as watch:
        for batch in loader(2):
            scaler.scale(watch.step(regression(model), batch)).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            torch.save((model, optimizer, scaler), "all.pt")
            twins = copy.deepcopy((model, optimizer, scaler))
    return state_of(*twins, *torch.load("all.pt", weights_only=False))


def with_fabric(guard, **options):
    logger = L.fabric.loggers.CSVLogger(".")
    fabric, model = fabric_of(loggers=logger, **options), network(nn.Dropout(0.2))
    model, optimizer = fabric.setup(model, torch.optim.Adam(model.parameters()))

    def loss_of(batch):
        fabric.log("loss", loss := regression(model)(batch))
        return loss

    with watching(guard, model, optimizer, fabric=fabric) as watch:
        for batch in watch.loader(fabric.setup_dataloaders(loader(12, shuffle=True))):
            fabric.backward(watch.step(loss_of, batch))
            fabric.clip_gradients(model, optimizer, clip_val=1.0)
            optimizer.step()
            optimizer.zero_grad()
    logged = [row["loss"] for row in logger.experiment.metrics if "loss" in row]
    assert len(logged) == 12
    return [*state_of(model, optimizer), logged]


@loop
def fabric_in_bfloat16(guard):
    return with_fabric(guard, precision="bf16-mixed")


@loop
def fabric_with_a_scaler(guard):
    return with_fabric(guard, plugins=MixedPrecision("16-mixed", "cpu", torch.GradScaler("cpu")))


@pytest.mark.filterwarnings("error:.*lr_scheduler")
@pytest.mark.parametrize("name", LOOPS)
def test_a_healthy_loop_is_silent_and_bit_identical(name):
    guard, states = Guard(anomaly=AnomalyLocator(on_finding="rollback", on_spike="skip")), []
    for each in (guard, None):
        L.seed_everything(0, verbose=False)
        states.append(LOOPS[name](each))
    assert_identical(*states)
    assert causes(guard) == []
    assert [each.summary for each in guard.findings if each.cause == "not_checked"] == []
    assert guard.findings


@pytest.mark.parametrize("error", [None, KeyError])
def test_nothing_of_ours_is_left_after_the_block(error):
    model, scaler, batches = network(), torch.GradScaler("cpu"), loader()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    scheduler = lr_scheduler.StepLR(optimizer, 1)

    def methods():
        owners = (torch, torch.autograd, torch.overrides, optimizer, scaler, scheduler, batches)
        found = [{k: v for k, v in vars(each).items() if callable(v)} for each in owners]
        hooks = [dict(each._backward_hooks or {}) for each in model.parameters()]
        return found[1:], found[0]["set_autocast_cache_enabled"], hooks

    before = methods()
    try:
        with Guard().watch(model, optimizer, scaler=scaler) as watch:
            scaler.scale(
                watch.step(regression(model), next(iter(watch.loader(batches))))
            ).backward()
            assert methods() != before
            if error:
                raise error
    except KeyError:
        pass
    assert methods() == before


def test_a_guard_keeps_no_model_alive():
    guard, model = Guard(), network()
    optimizer, alive = torch.optim.SGD(model.parameters(), 0.1), weakref.ref(model)
    with guard.watch(model, optimizer) as watch:
        train(watch, regression(model), optimizer, watch.loader(loader()))
    del model, optimizer, watch
    gc.collect()
    assert alive() is None
