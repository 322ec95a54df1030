import pytest
from tvm import relax

from d2py.book import draw, show
from d2py.graph.names import named, with_names


@pytest.fixture
def shown(monkeypatch):
    """The MIME bundles that the helpers display."""
    bundles = []
    for module in (show, draw):
        monkeypatch.setattr(module, "display", lambda bundle, **_: bundles.append(bundle))
    return bundles


@pytest.fixture
def toy():
    """relu, split in two, add, relu; the first layer has a name full of markup."""
    x = relax.Var("x", relax.TensorType((1, 4), "float32"))
    builder = relax.BlockBuilder()
    with builder.function("main", [x]):
        with builder.dataflow():
            first = builder.emit(named(relax.op.nn.relu(x), '<b>"a" & \\N</b>'))
            halves = builder.emit(relax.op.split(first, 2, axis=1))
            total = builder.emit(relax.op.add(halves[0], halves[1]))
            result = builder.emit_output(relax.op.nn.relu(total))
        builder.emit_func_output(result)
    return with_names(builder.get(), ["in.put"], ["scores"])
