"""Compare the FLOP counts of dispatched kernels with analytic formulas for the functions that a model calls."""

import math

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

import example_models
from bench.config.specs import ModelInstanceSpec
from bench.modeling.building import build_model
from bench.modeling.summary import compute_model_stats
from bench.registry import lookup


class AnalyticFlopCounter(TorchFunctionMode):
    forward_flops = 0
    backward_flops = 0

    def add_macs(self, mac_count, *operands_require_grad):
        self.forward_flops += 2 * mac_count
        self.backward_flops += 2 * mac_count * sum(operands_require_grad)

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        match func.__name__:
            case "linear" | "conv2d":
                self.add_macs(
                    result.numel() * math.prod(args[1].shape[1:]), args[0].requires_grad, args[1].requires_grad
                )
            case "matmul" | "__matmul__" | "bmm":
                self.add_macs(result.numel() * args[0].shape[-1], args[0].requires_grad, args[1].requires_grad)
            case "scaled_dot_product_attention":
                self.add_macs((args[0].numel() + result.numel()) * args[1].shape[-2], True, True)
            case "multi_head_attention_forward":
                token_count, _, width = args[0].shape
                self.add_macs(args[0].numel() * (4 * width + 2 * token_count), True, True)
            case "lstm":
                batch_size, step_count, _ = args[0].shape
                for index, weight in enumerate(param for param in args[2] if param.ndim == 2):
                    self.add_macs(batch_size * step_count * weight.numel(), True, index > 0 or args[0].requires_grad)
                    if index % 2:  # A recurrent weight. The initial hidden state requires no gradient.
                        self.backward_flops -= 2 * batch_size * weight.numel()
        return result


class Transformer(nn.Module):
    def __init__(self, num_classes):
        super().__init__()
        self.embed = nn.Linear(64, 96)
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(96, 4, 192, batch_first=True), 2)
        self.head = nn.Linear(96, num_classes)

    def forward(self, images):
        return self.head(self.encoder(self.embed(images.flatten(1, 2))).mean(1))


class DeepLstm(nn.Module):
    def __init__(self, num_classes):
        super().__init__()
        self.lstm = nn.LSTM(64, 48, num_layers=2, batch_first=True)
        self.head = nn.Linear(48, num_classes)

    def forward(self, images):
        return self.head(self.lstm(images.flatten(1, 2))[0][:, -1])


ZOO_MODELS = [
    "timm:resnet18",
    "timm:regnety_002",
    "timm:efficientnet_b0",
    "timm:convnext_atto",
    "timm:vit_tiny_patch16_224",
    "timm:resmlp_12_224",
    "timm:mobilevit_xxs",
    "timm:poolformer_s12",
    "torchvision:densenet121",
    "torchvision:shufflenet_v2_x0_5",
    "torchvision:swin_t",
]


def make_instance_spec(model, input_shape=(3, 64, 64)):
    return ModelInstanceSpec(lookup.resolve_model_spec(model), input_shape, 10)


@pytest.mark.integration
@pytest.mark.parametrize("model_reference", [*ZOO_MODELS, DeepLstm, Transformer])
def test_flops_match_analytic_formulas(model_reference):
    instance_spec = make_instance_spec(model_reference)
    model_stats = compute_model_stats(instance_spec)
    model = build_model(lookup.load_model_entry(instance_spec.model), instance_spec).train()
    batch_size = 2
    with AnalyticFlopCounter() as counter:
        model(torch.randn(batch_size, *instance_spec.input_shape))
    expected_train_flops = (counter.forward_flops + counter.backward_flops) / batch_size
    assert model_stats.flops == pytest.approx(counter.forward_flops / batch_size, rel=0.001)
    assert model_stats.train_flops == pytest.approx(expected_train_flops, rel=0.001)
    assert not model_stats.uncounted


@pytest.mark.parametrize(
    "model,field,expected_flops",
    [
        (example_models.Lstm, "flops", 296_192),
        (example_models.build_depthwise_cnn, "train_flops", 372_480),
        pytest.param(example_models.LayerDrop, "flops", 107_776, marks=pytest.mark.integration),
    ],
)
def test_flops_match_known_values(model, field, expected_flops):
    assert getattr(compute_model_stats(make_instance_spec(model, (1, 8, 8))), field) == expected_flops


@pytest.mark.integration
def test_stochastic_layers_are_weighted_by_probability():
    expected_flops = 2 * 8192 + 3 * 1280 + 3 * 6 * 8192  # On average, 6 of the 12 blocks run.
    model_stats = compute_model_stats(make_instance_spec(example_models.LayerDrop, (1, 8, 8)))
    assert model_stats.train_flops == pytest.approx(expected_flops, rel=0.1)


UNCOUNTED_OPERATIONS = {
    "fft_r2c": lambda x: torch.fft.rfft(x).abs()[:, :10],
    "cdist": lambda x: torch.cdist(x, torch.ones(10, 64), p=1),
    "products by broadcasting": lambda x: (x[:, None] * torch.ones(10, 64)).sum(2),
    "trilinear": lambda x: nn.functional.bilinear(x, x, torch.ones(10, 64, 64)),
}


def make_model_class(operation):
    class UncountedHead(example_models.TwoLayers):
        def forward(self, images):
            return operation(self.extract_features(images))

    return UncountedHead


@pytest.mark.parametrize("operation_name", UNCOUNTED_OPERATIONS)
def test_uncounted_operation_is_recorded(operation_name):
    model_class = make_model_class(UNCOUNTED_OPERATIONS[operation_name])
    model_stats = compute_model_stats(make_instance_spec(model_class, (1, 8, 8)))
    assert operation_name in ", ".join(model_stats.uncounted)
    assert model_stats.flops == 8192  # Only the first layer is counted.


@pytest.mark.parametrize("operation_name", UNCOUNTED_OPERATIONS)
def test_report_marks_incomplete_flop_count(run, operation_name):
    result = run(make_model_class(UNCOUNTED_OPERATIONS[operation_name]), measure="size")
    html = result.report.read_text()
    assert operation_name in result.sizes.uncounted[0]
    assert "over 8.19k" in html
    assert f"The FLOPs of UncountedHead exclude: {result.sizes.uncounted[0]}" in html
