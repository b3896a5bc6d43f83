"""The environment that is built on top of Intel's image."""

import sys
import venv
from unittest.mock import patch

import pytest
from packaging.requirements import Requirement

from scripts import hpu_environment
from tests.helpers import ROOT, run_program

CONSTRAINTS = (ROOT / "constraints.txt").read_text()


def test_it_needs_no_ensurepip_and_installs_into_itself(tmp_path):
    with patch.object(venv.EnvBuilder, "_setup_pip", side_effect=ModuleNotFoundError("ensurepip")):
        hpu_environment.create(tmp_path)
    ask = "import pip, pytest, sysconfig; print(sysconfig.get_path('purelib'))"
    assert run_program(tmp_path / "bin/python", "-c", ask).stdout.startswith(str(tmp_path))


@pytest.mark.parametrize(("python", "transformers"), [("3.10", "==5.20.2"), ("3.12", "==5.27.1")])
def test_each_library_has_one_pin_and_intels_builds_win(python, transformers):
    lines = hpu_environment.pins({"torch": "2.11.0+cpu", "numpy": "1.26.4"}, CONSTRAINTS)
    every = [Requirement(line) for line in lines if not line.startswith("#")]
    pins = [each for each in every if not each.marker or each.marker.evaluate({"python_version": python})]
    found = {each.name: str(each.specifier) for each in pins}
    assert len(found) == len(pins) == len({each.name for each in every})
    assert (found["torch"], found["numpy"], found["transformers"]) == ("==2.11.0+cpu", "==1.26.4", transformers)


@pytest.mark.parametrize(
    ("kept", "words"), [({"torch": "2.5.1a0+git6fc067b"}, "1.20 is the oldest"), ({}, f"{sys.executable} has no torch")]
)
def test_an_image_that_cannot_serve_is_named(kept, words):
    with pytest.raises(SystemExit, match=words):
        hpu_environment.pins(kept, CONSTRAINTS)
