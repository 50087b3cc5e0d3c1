"""A comment ends with its line of the file, however YAML joins the lines."""

import pytest
import yaml

import opgen

HEAD = "inputs: [x]\noutputs: [y]\n"
# Each takes a formula whose later lines are indented.
STYLES = {
    "folded": ">\n      {}",
    "stripped": ">-  # a comment of YAML's\n      {}",
    "single": "'{}'",
    "double": '"{}"',
    "anchored": '&name "{}"',
}
FIELDS = {
    "forward": "forward: {}",
    "backward": "forward: y = x\nbackward: {}",
    "require": "forward: y = x\nattrs: {{on: {{type: bool, default: no}}}}\nrequire:\n  - {}",
    "sets": "forward: y = p * x\nattrs:\n  p: {{type: int, default: 1}}\n"
    "  q:\n    type: int\n    sets: {}",
}
FORMULAS = [
    ("forward", "y = 1.5 * x§\ny = y - 1"),
    ("forward", "y = 1.5 * x§\ny -= 1§\ny *= 2"),
    ("forward", "y = 1.5 * x§\n- 1"),
    ("forward", "y = 1.5 *§\nx"),
    ("forward", "y = maximum(x,§\n7)"),
    ("forward", "y = x§\nif False else 2 * x"),
    ("forward", "y = x;§\ny = y + z"),
    ("forward", "y = x§\ny = 2 y"),
    ("forward", "y = x§\n\ny = y - 1§"),
    ("backward", "dx = dy§\ndx = 2 * dx"),
    ("backward", "dx = dy§\n* 3"),
    ("require", "ndim(x) == 0§\nndim(x) == 1"),
    ("require", "ndim(x) == 0§\nand on"),
    ("require", "ndim(x) == 0§\non"),
    ("sets", "p = q§\n+ 1"),
    ("sets", "p = q§\np = 2"),
]


def outcome(text, **attrs):
    """The value and the gradient, or the error's place and cause."""
    try:
        function = opgen.loads(HEAD + text)
        return [each(2.0, *dy, **attrs, backend="numpy") for each, dy in both(function)]
    except ValueError as problem:
        return str(problem).partition("\n")[0].split()


def both(function):
    return (function, []), (function.grad, [1.0])


@pytest.mark.parametrize("style", STYLES.values(), ids=STYLES)
def test_a_formula_means_what_it_does_without_its_comments(style):
    for field, formula in FORMULAS:
        text = FIELDS[field].format(style.format(formula.replace("\n", "\n      ")))
        attrs = {"q": 4} if field == "sets" else {}
        expected = outcome(text.replace("§", ""), **attrs)
        assert outcome(text.replace("§", "  # my y = z, été"), **attrs) == expected, text


@pytest.mark.parametrize(
    "formula",
    [
        "y = 1.5 * x# scale\n  y = y - 1",
        "y = 1.5 * x  # scale\n  y = y - 1",
        '"y = 1.5 * x  # scale\\\n  \\ y = y - 1"',
        '"y = \\x31.5 * x  # \\"scale\\"\n  y = y - 1"',
        "'y = 1.5 * x  # it''s ''x''\n  y = y - 1'",
        '"y = 1.5 * x  # scale\\ry = y - 1"',
        "|\n  y = 1.5 * x  # scale\u2028  y = y - 1",
    ],
)
def test_no_other_way_of_joining_lines_hides_a_statement(formula):
    with pytest.raises(opgen.OpdefError, match="invalid"):
        opgen.loads(f"{HEAD}forward: {formula}")


@pytest.mark.parametrize(
    "formula",
    [
        ">\n  y = 1.5 *\n  x  # scale\n",
        ">\n  y = 1.5 * x  # scale\n  # and no more\n",
        ">\n  # first\n  # second\n  y = 1.5 * x\n",
        ">\n  y = 1.5 * x  # a comment that goes on\n  for a while, so that x = 0 is\n  safe\n",
        "y = 1.5\n  * x  # scale\n",
    ],
)
def test_comments_that_hide_nothing_are_allowed(formula):
    assert outcome(f"forward: {formula}") == [3, 1.5]


def test_a_comment_that_a_yaml_writer_has_wrapped_is_one_comment():
    formula = "t = x  # " + "a remark about the scale of it all, " * 6 + "\ny = 1.5 * t\n"
    for style in ("'", '"', ">"):
        assert outcome(yaml.dump({"forward": formula}, default_style=style)) == [3, 1.5]


def test_a_hash_in_a_string_or_a_doc_is_text_and_a_package_agrees(build_package):
    text = f"""{HEAD}doc: >
  Step #1
  y = x
require: >
  ndim(x) == 0, "see #2
  + 3"
forward: >
  y = 1.5 * x  # scale
  - 1
"""
    function = build_package({"f": text}).f
    assert "Step #1 y = x" in function.__doc__ and function(2.0, backend="numpy") == 2
    with pytest.raises(ValueError, match=r"see #2 \+ 3"):
        function([2.0])
