"""What can be checked of the GPU paths on a CPU."""

import copy
import pickle
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from forechart.models.mihst import devices, estimator, tp_berta, training
from forechart.models.mihst.network.mihst import Network
from forechart.notes.config import EncoderConfig
from forechart.notes.encoder import TextEncoder
from support import event, moments_at, note, stay, timeline_of

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def mihst(forecast_run):
    return forecast_run.model("mihst").estimator


@pytest.fixture(scope="module")
def charts():
    labs = [event("LAB/50912", at, at / 9, unit="mg/dL") for at in range(1, 40)]
    timeline = timeline_of([*labs, note("Acute kidney injury.", 3)], [stay("a", 0, None)])
    return next(timeline.charts(moments_at(2, 5, 9, 20, 50, stay="a")))


@pytest.fixture(params=["curve", "tp-berta"])
def network(mihst, request):
    names = [signal.name for signal in mihst.vocabulary()]
    if request.param == "curve":
        return copy.deepcopy(mihst.network).requires_grad_()
    return Network(replace(mihst.config.shape, pre_norm=False), tp_berta.from_scratch(names, 8, 2)).double()


def gradients(network, batch):
    torch.manual_seed(0)
    return torch.autograd.grad(network.train()(batch).sum(), list(network.parameters()), materialize_grads=True)


@pytest.mark.parametrize(("major", "precision"), [(7, "fp16"), (8, "bf16")])
def test_a_gpu_that_only_emulates_bfloat16_trains_in_float16(major, precision, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(major=major))
    monkeypatch.setattr(torch.cuda, "_check_bf16_tensor_supported", lambda _: True)
    assert devices.mixed_precision() == precision


def test_every_tensor_is_made_on_the_networks_device(mihst, network, charts):
    def work():
        live = mihst.start_stay(next(charts.batches(1))).scores()
        learnt = gradients(network, mihst.batch(list(mihst.sequences(charts))))[0].numpy()
        return mihst.predict(charts), mihst.embed(charts), mihst.explain(charts, [1])["share"].to_numpy(), live, learnt

    expected = work()
    with torch.device("meta"):  # a tensor that names no device lands here, as it would on the CPU beside a GPU
        np.testing.assert_equal(work(), expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_mixed_precision_gives_nearly_the_same_logits(mihst, network, charts, dtype):
    batch = mihst.batch(list(mihst.sequences(charts)))
    expected = network.eval()(batch).float()
    batch = batch._replace(values=batch.values.float(), chunks=batch.chunks.float(), hours=batch.hours.float())
    with torch.autocast("cpu", dtype):
        logits = network.float()(batch)
    logits.sum().backward()
    torch.testing.assert_close(logits, expected, atol=0.05, rtol=0.05)


def test_deterministic_training_needs_no_kernel_that_cuda_lacks(mihst, network, charts):
    lacking = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            name = operation.overloadpacket.__name__
            is_float_cumsum = name == "cumsum" and args[0].is_floating_point()
            if is_float_cumsum or (name == "_embedding_bag_backward" and args[8] == 2):  # the mode "max"
                lacking.append(name)
            return operation(*args, **kwargs or {})

    batch = mihst.batch(list(mihst.sequences(charts)))
    with Watch(), devices.deterministic_kernels():
        deterministic = gradients(network, batch)
    assert not lacking
    with Watch():
        torch.testing.assert_close(deterministic, gradients(network, batch))
    assert lacking


def test_an_encoder_with_no_deterministic_kernels_still_trains_and_says_so(encoder, monkeypatch):
    monkeypatch.setattr(devices, "needs_deterministic_kernels", lambda _: True)
    learner = SimpleNamespace(encoder=TextEncoder.load(EncoderConfig(source=encoder, precision="float32")))
    kernels, warnings = training._choose_kernels(CPU, learner)
    with kernels:
        assert torch.are_deterministic_algorithms_enabled()
    assert not warnings
    assert all(parameter.grad is None for parameter in learner.encoder.network.parameters())

    monkeypatch.setattr(learner.encoder, "pool", lambda _: torch.zeros(1).put_(torch.tensor([0]), torch.ones(1)))
    kernels, warnings = training._choose_kernels(CPU, learner)
    with kernels:
        assert not torch.are_deterministic_algorithms_enabled()
    assert "may differ" in warnings[0]


def test_a_pickled_model_runs_on_the_device_of_whoever_loads_it(mihst, charts, monkeypatch):
    monkeypatch.setattr(mihst, "device", torch.device("cuda"))
    pickled = pickle.dumps(mihst)
    monkeypatch.undo()
    np.testing.assert_array_equal(pickle.loads(pickled).predict(charts), mihst.predict(charts))
    monkeypatch.setattr(estimator, "available_device", lambda: torch.device("meta"))
    assert pickle.loads(pickled).network.empty_state.is_meta
