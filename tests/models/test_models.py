import pytest
import torch
from torch.nn import functional as F

from anyrank.models import net
from anyrank.models.batch_norm import BatchNorm2d
from anyrank.models.convnet import ConvNet
from anyrank.models.linear import Linear
from anyrank.models.net import Dropout, Net
from anyrank.models.pyramidnet import PyramidNet
from anyrank.models.resnet import resnet18
from anyrank.models.whitened_net import WhitenedNet, Whitening
from benchmarks import plain_models


@pytest.mark.parametrize(
    ("depth", "alpha", "bottleneck", "published"),
    [
        (110, 48, False, 1_772_706),
        (110, 84, False, 3_904_446),
        (110, 270, False, 28_485_477),
        (164, 270, True, 27_216_021),
    ],
)
def test_pyramidnet_has_the_published_parameter_count(depth, alpha, bottleneck, published):
    with torch.device("meta"):
        model = PyramidNet(depth=depth, alpha=alpha, bottleneck=bottleneck)
    assert sum(parameter.numel() for parameter in model.parameters()) == published


def assert_same_function(fast, plain, inputs):
    for model in (fast.double(), plain.double()):
        model(inputs.double()).double().square().sum().backward()
    torch.testing.assert_close(fast(inputs.double()).float(), plain(inputs.double()).float())
    for ours, theirs in zip(fast.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_net_loads_the_mnist_examples_weights_and_computes_the_same(layout):
    fast, plain = Net().eval(), plain_models.Net().eval()
    fast.load_state_dict(plain.state_dict(), strict=True)
    assert sum(parameter.numel() for parameter in fast.parameters()) == 1_199_882
    assert_same_function(fast, plain, torch.randn(3, 1, 28, 28).clone(memory_format=layout))


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_pyramidnet_computes_what_a_plain_one_does(layout):
    fast, plain = PyramidNet(depth=14, alpha=17), plain_models.PyramidNet(14, 17)
    fast.load_state_dict(dict(zip(fast.state_dict(), plain.state_dict().values(), strict=True)))
    assert_same_function(fast, plain, torch.randn(16, 3, 16, 16).clone(memory_format=layout))
    for ours, theirs in zip(fast.buffers(), plain.buffers(), strict=True):
        torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("shape", [(1, 28, 28), (3, 32, 32), (3, 15, 21)])
def test_each_model_takes_each_image_shape(shape):
    models = [
        Net(shape, 7),
        Linear(shape, 7),
        ConvNet(shape, 7),
        resnet18(shape, 7),
        PyramidNet(shape, 7, 11, 5, True),
        WhitenedNet(shape, 7, [8, 16]),
    ]
    assert [model(torch.randn(2, *shape)).shape for model in models] == [(2, 7)] * 6


def test_whitening_decorrelates_smooth_images_and_learns_nothing():
    torch.manual_seed(0)
    grey = F.avg_pool2d(torch.randn(64, 1, 36, 36), 5, stride=1)
    images, layer = 5 * grey + 0.2 * torch.randn(64, 3, 32, 32), Whitening(3)
    features = layer.norm(F.conv2d(images, layer.filters)).transpose(0, 1).flatten(1)
    torch.testing.assert_close(features.cov(), torch.eye(12), atol=0.05, rtol=0)
    assert not layer(images).requires_grad


def test_views_are_averaged_in_evaluation_alone():
    images, single = torch.randn(4, 3, 9, 9), WhitenedNet(widths=[8])
    padded = F.pad(images, (1, 1, 1, 1), mode="reflect")
    for views, crops in ((2, [images]), (6, [images, padded[..., :9, :9], padded[..., 2:, 2:]])):
        model = WhitenedNet(widths=[8], views=views)
        model.load_state_dict(single.state_dict())
        assert torch.equal(model(images), single.train()(images))
        single.eval()
        expected = sum(single(crop) + single(crop.flip(3)) for crop in crops) / views
        torch.testing.assert_close(model.eval()(images), expected)


@pytest.mark.parametrize("rate", [0.25, 0.5, 0.1])
def test_dropout_keeps_its_rate_and_the_mean(rate):
    torch.manual_seed(0)
    output = Dropout(rate)(torch.ones(50_001, 8))
    assert (output == 0).float().mean(0).tolist() == pytest.approx([rate] * 8, abs=0.01)
    assert output.unique().tolist() == pytest.approx([0, 1 / (1 - rate)])


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 4e-2)])
@pytest.mark.parametrize("shape", [(16, 21, 16, 16), (15, 21, 15, 15)])
def test_wide_batch_norm_is_batch_norm(shape, dtype, tolerance):
    torch.manual_seed(0)
    fast, plain = BatchNorm2d(21), torch.nn.BatchNorm2d(21).double()
    torch.nn.init.normal_(fast.weight), torch.nn.init.normal_(fast.bias)
    plain.load_state_dict(fast.state_dict())
    inputs = (torch.randn(shape) * 2 + 10).to(dtype, memory_format=torch.channels_last)
    grad_rows, results = torch.randn(shape).to(dtype), []
    for norm, given in ((fast, inputs), (plain, inputs.double())):
        output = norm(given.requires_grad_() if given.is_leaf else given)
        gradients = torch.autograd.grad(
            output, [given, norm.weight, norm.bias], grad_rows.to(output)
        )
        results.append([tensor.double() for tensor in (output, *gradients, *norm.buffers())])
        assert ("_Normalize" in output.grad_fn.name()) == (norm is fast)
    torch.testing.assert_close(*results, atol=tolerance, rtol=tolerance)


def test_pyramidnets_gradients_in_bf16_are_as_close_to_the_truth_as_a_plain_ones():
    torch.manual_seed(0)
    fast, plain = PyramidNet(depth=14, alpha=17), plain_models.PyramidNet(14, 17)
    fast.load_state_dict(dict(zip(fast.state_dict(), plain.state_dict().values(), strict=True)))
    inputs = torch.randn(16, 3, 32, 32).clone(memory_format=torch.channels_last)

    def gradient(model, in_bf16):
        with torch.autocast("cpu", enabled=in_bf16):
            loss = torch.nn.functional.cross_entropy(model(inputs), torch.arange(16) % 10)
        return torch.cat([g.flatten() for g in torch.autograd.grad(loss, model.parameters())])

    truth = gradient(plain, False)
    ours, theirs = ((gradient(model, True) - truth).norm() for model in (fast, plain))
    assert 0 < ours < 1.25 * theirs


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize("shape", [(16, 9216), (3, 5, 9216)])
def test_linear_through_onednn_is_linear(monkeypatch, shape):
    monkeypatch.setattr(net, "_ONEDNN_MULTIPLIES_FASTER", True)
    torch.manual_seed(0)
    fast, plain = net.OneDnnLinear(9216, 20), torch.nn.Linear(9216, 20)
    plain.load_state_dict(fast.state_dict())
    inputs, results = torch.randn(shape, requires_grad=True), []
    for layer in (fast, plain):
        output = layer(inputs)
        results.append(
            [output, *torch.autograd.grad(output.sin().sum(), [inputs, *layer.parameters()])]
        )
        assert ("ToDense" in output.grad_fn.name()) == (layer is fast)
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)
