"""CUDA graphs, ONNX Runtime's binding, and tensors beside a network's weights."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gpujobs import InputError, Model, Tiles, Windows, infer, task_parallel
from gpujobs.kernels.ensemble import Ensemble
from gpujobs.kernels.sources.resolve import resolve
from tests.gpus import need_card
from tests.inference.models import noise

torch = pytest.importorskip("torch")
nn = torch.nn
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
IMAGE = noise(60, 90)
WINDOWS = {"tiling": Windows(8), "batch_size": 4}


def _net(forward, **attributes):
    class Net(nn.Module):
        def forward(self, x):
            return forward(self, x)

    torch.manual_seed(0)
    net = Net()
    net.conv = nn.Conv2d(1, 2, 3, padding=1)
    vars(net).update(attributes)
    return net.eval()


def test_graphs_give_the_eager_result_on_any_device_list(gpus, gpu_counts):
    net = _net(lambda self, x: {"a": self.conv(x.mul_(2)).relu(), "b": x.flip(2)})
    expected = infer(IMAGE, Model(net, tta=True), [0], **WINDOWS)
    eager = gpu_counts and gpu_counts()
    one = infer(IMAGE, Model(net, tta=True, cuda_graphs=True), [0], **WINDOWS)
    if gpu_counts:
        replayed = gpu_counts()
        assert replayed.kernels["graph"] > 200 and replayed.waits - eager.waits < 50
    two = infer(IMAGE, Model(net, tta=True, cuda_graphs=True), gpus[:2], **WINDOWS)
    for key in "ab":
        assert one[key].tobytes() == two[key].tobytes()
        assert_allclose(one[key], expected[key], atol=1e-5)


def test_a_graph_keeps_what_the_network_had_cached_for_its_shape(gpus, gpu_counts):
    def forward(self, x):
        if len(self.ones) != len(x):
            self.ones = torch.ones_like(x)
        return x + self.ones

    found = infer(IMAGE, Model(_net(forward, ones=[]), cuda_graphs=True), [0], **WINDOWS)
    assert not gpu_counts or gpu_counts().kernels["graph"]
    assert_allclose(found, IMAGE + 1, atol=1e-5)


def _counting(self, x):
    self.calls += len(x) == 4
    return x + self.calls


@pytest.mark.parametrize(
    ("forward", "cause"),
    [(lambda _, x: x if x.max() < 99 else -x, "when stream is capturing"), (_counting, "output differs")],
)
def test_what_a_graph_would_get_wrong_is_refused(gpus, forward, cause):
    with pytest.raises(InputError, match=f"leave out --cuda-graphs.*{cause}"):
        infer(IMAGE, Model(_net(forward, calls=0), cuda_graphs=True), [0], **WINDOWS)


def test_tensors_beside_the_weights_move_too(gpus):
    def forward(self, x):
        x = (x - self.mean) * self.nested["scales"][0][0] + self.helper.shift + self.closure()
        return self.conv(x) + self.bias.view(-1, 1, 1)

    offset = noise(1, 1, 1)
    mean, scale, shift, hidden = (torch.tensor(offset + n) for n in range(4))
    net = _net(forward, mean=mean, nested={"scales": [(scale,)]}, helper=SimpleNamespace(shift=shift))
    net.closure, net.bias = lambda: hidden, net.conv.bias.detach()
    weights = {name: value + 1 for name, value in net.state_dict().items()}
    found = infer(IMAGE, Model(net, weights=weights), [0], tiling=Tiles(halo=1))
    net.load_state_dict(weights)
    assert_allclose(found, net(torch.tensor(IMAGE)[None, None])[0].detach(), atol=1e-4)


def test_torchscript_s_constants_and_devices_move_too(gpus):
    def forward(self, x):
        return self.conv(x - self.mean) + torch.ones(x.shape[-1] // 2 * 2, device=x.device)

    traced = torch.jit.trace(_net(forward, mean=torch.ones(1, 1)), torch.ones(1, 1, 8, 8))
    traced.save("traced.pt"), torch.jit.freeze(traced).save("frozen.pt")

    def places(model, device):
        net = Ensemble(model, device, 1)._members[0]._net
        constants = [node.output().toIValue() for node in net.graph.findAllNodes("prim::Constant")]
        tensors = [each for each in [*constants, *net.parameters()] if torch.is_tensor(each)]
        made_on = net.graph.findNode("aten::ones").namedInput("device").toIValue()
        return sorted((each.ndim, each.device.type) for each in tensors), str(made_on)

    for tensors, made_on in task_parallel(places, [resolve("traced.pt"), resolve("frozen.pt")], [0]):
        assert tensors == [(0, "cpu"), (1, "cuda"), (2, "cuda"), (4, "cuda")] and made_on == "cuda:0"


def test_an_exported_program_s_constants_and_devices_move_too(gpus):
    def forward(self, x):
        return self.conv(x - self.mean) + torch.ones(8, device=x.device)

    net = _net(forward, mean=torch.ones(1, 1))
    program = torch.export.export(net, (torch.ones(4, 1, 8, 8),))
    assert_allclose(infer(IMAGE, program, [0], **WINDOWS), infer(IMAGE, net, ["cpu"], **WINDOWS), atol=1e-5)


@pytest.fixture
def onnx_file():
    """Scores and a mask, from an input of whole numbers."""
    onnx = pytest.importorskip("onnx")
    shape, node, end = ["n", 1, "h", "w"], onnx.helper.make_node, onnx.helper.make_tensor_value_info
    nodes = [
        node("Cast", ["x"], ["a"], to=1),
        node("Sqrt", ["a"], ["root"]),
        node("Cast", ["x"], ["set"], to=9),
    ]
    graph = onnx.helper.make_graph(
        nodes, "net", [end("x", 2, shape)], [end("root", 1, shape), end("set", 9, shape)]
    )
    model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 17)], ir_version=9)
    onnx.save(model, "net.onnx")
    return Path("net.onnx")


COUNTS = np.random.default_rng(0).integers(0, 9, IMAGE.shape)


def _check_onnx(onnx_file, gpu_counts, devices):
    found = infer(COUNTS, onnx_file, devices, **WINDOWS)
    assert_allclose(found["root"], np.sqrt(COUNTS), atol=1e-5)
    assert_array_equal(found["set"], COUNTS > 0)
    if gpu_counts:
        counts = gpu_counts()
        assert counts.uploaded and not [place for place in counts.waits_at if "onnx" in place]


def test_onnx_runtime_works_on_cupy_s_memory(cupy, onnx_file, gpu_counts):
    _check_onnx(onnx_file, gpu_counts, [0, 0])


def test_onnx_runtime_works_on_pytorch_s_memory(gpus, onnx_file, gpu_counts):
    _check_onnx(onnx_file, gpu_counts, gpus[:2])


def test_onnx_runtime_needs_neither(without_cupy, onnx_file, gpu_counts, capsys):
    Path("model.py").write_text(
        "import torch\n\ndef make():\n    torch.cuda.is_available = lambda: False\n    return 'net.onnx'\n"
    )
    found = infer(COUNTS, "model.py:make", [0], **WINDOWS)
    assert_allclose(found["root"], np.sqrt(COUNTS), atol=1e-5)
    assert not gpu_counts().uploaded and "blended on the host" in capsys.readouterr().err


@pytest.mark.gpu
@pytest.mark.parametrize("form", ["graphs", "compiled", "compiled graphs", "frozen", "frozen graphs"])
def test_on_a_real_gpu_each_form_of_a_network_gives_a_cpu_s_result(form):
    if form != "graphs":
        need_card()
    net = _net(
        lambda self, x: self.conv(x - self.mean) + torch.ones(8, device=x.device), mean=torch.ones(1, 1)
    )
    source = torch.jit.freeze(torch.jit.trace(net, torch.ones(4, 1, 8, 8))) if "frozen" in form else net
    model = Model(source, compile="compiled" in form, cuda_graphs="graphs" in form)
    one, two = (infer(IMAGE, model, [0] * count, **WINDOWS) for count in (1, 2))
    assert one.tobytes() == two.tobytes()
    assert_allclose(one, infer(IMAGE, net, ["cpu"], **WINDOWS), atol=1e-2)
