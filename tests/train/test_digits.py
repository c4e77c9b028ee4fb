import re
import runpy
from pathlib import Path


def test_the_digits_example_reads_97_percent(capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "digits.py"))
    assert float(re.search(r"held-out digits: ([\d.]+)%", capsys.readouterr().out)[1]) >= 97
