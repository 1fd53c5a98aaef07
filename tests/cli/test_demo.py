import re

from gradmesh.cli import main


def test_shows_the_plan_and_a_falling_loss(capsys):
    assert main(["demo", "--devices", "2", "--epochs", "30"]) == 0
    shown = capsys.readouterr()
    assert "all_reduce" in shown.out
    assert "30/30" in shown.err
    first, last = map(float, re.search(r"fell from (\S+) to (\S+)", shown.out).groups())
    assert last < first / 5
