from xml.etree import ElementTree

from d2py.book import draw
from d2py.graph.ir import op_name


def parts(bundle, kind):
    """The texts of each node, edge or cluster in a drawing."""
    svg = ElementTree.fromstring(bundle["image/svg+xml"])
    groups = svg.findall(f".//{{*}}g[@class='{kind}']")
    return [[text.text.strip() for text in group.findall("{*}text")] for group in groups]


def test_a_graph_has_every_call_and_sees_through_tuples(shown, toy, capfd):
    draw.graph(toy, names=True)
    expected = [["in.put"], ["nn.relu", '<b>"a" & \\N</b>'], ["split"], ["add"], ["nn.relu"]]
    assert sorted(parts(shown[0], "node")) == sorted([*expected, ["scores"]])
    assert len(parts(shown[0], "edge")) == 5
    assert ["1×4"] in parts(shown[0], "edge")
    assert capfd.readouterr().err == ""


def test_an_excerpt_of_a_graph_says_what_follows(shown, toy):
    draw.graph(toy["main"], start=1, count=1)
    assert sorted(parts(shown[0], "node")) == [["..."], ["2 more calls"], ["split"]]


def test_calls_are_coloured_and_framed(shown, toy):
    draw.graph(toy, colour=lambda call: "red" if op_name(call) == "add" else None, group=op_name)
    assert shown[0]["image/svg+xml"].count(draw.FILLS["red"]) == 1
    assert sorted(parts(shown[0], "cluster")) == [["add"], ["nn.relu"], ["split"]]


def test_a_diagram_tells_equal_boxes_apart(shown):
    draw.diagram(["a", "b", "a#2"], ["a", "b", "<c>"], labels={("a", "b"): "x < y"})
    assert sorted(parts(shown[0], "node")) == [["<c>"], ["a"], ["a"], ["b"]]
    assert len(parts(shown[0], "edge")) == 3
    assert ["x < y"] in parts(shown[0], "edge")


def test_a_drawing_is_also_told_in_words(shown):
    draw.diagram(["a\nb", "<c> \\", "d#1"], ["<c> \\", "d#2"], ["alone"])
    assert shown[0]["text/plain"] == "alone; a b → <c> \\ → d; <c> \\ → d"
