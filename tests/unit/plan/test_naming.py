"""A change's code leaves the script's own names as they are."""

from pathlib import Path

import pytest

from lightning_memviz.model.code import Arguments, Statements
from lightning_memviz.model.script import Site
from lightning_memviz.plan.fix import editing, naming

ROUNDS = "import math\nfrom operator import neg\nfor item in [1.5]:\n    found.append(neg(math.floor(item)))"
HERE = "pass  # here"


def site_in(source, name=""):
    Path("job.py").write_text(source)
    number, line = next((at, line) for at, line in enumerate(source.split("\n"), 1) if "# here" in line)
    return Site("job.py", number, len(line) - len(line.lstrip()), name)


def run(piece):
    found = []
    exec(editing.apply([naming.fitted(piece)], []).files["job.py"], {"found": found})
    return found


@pytest.mark.parametrize(
    "source",
    [
        f"import math\ndef main():\n    x = math.ceil(6.5)\n    {HERE}\n    found.append(x)\nmain()",
        f"from math import *\nfrom math import ceil as neg\ndef f():\n    {HERE}\n    found.append(neg(6.5))\nf()",
        f"def neg():\n    return 7\n{HERE}\nfound.append(neg())",
        f"def main(item, item_):\n    {HERE}\n    found.append(item + item_)\nmain(3, 4)",
        f"from operator import neg\nneg = 7\n{HERE}\nfound.append(neg)",
        f"{HERE}\nimport math\nfound.append(math.ceil(6.5))",
    ],
    ids=["an import that is used above", "another import", "a function", "arguments", "a variable", "a later import"],
)
def test_the_script_and_the_new_code_each_keep_their_meaning(source):
    assert run(Statements(site_in(source), "before", "", ROUNDS)) == [-1, 7]


def test_code_whose_names_are_free_stays_as_it_is():
    piece = Statements(site_in(f"import math\nmath.e\n{HERE}"), "before", "", ROUNDS)
    assert naming.fitted(piece) == piece


def test_an_argument_follows_the_new_name_of_its_import():
    site = site_in("def keep(**given):\n    found.append(given['a'])\nneg = 7\nkeep()  # here\nfound += [neg]", "keep")
    assert run(Arguments(site, {"a": "neg(1)"}, "from operator import neg")) == [-1, 7]
