"""The suite as a pytest plugin. Load it with `pytest_plugins = ["gaudi_models.plugin"]`.

An installed copy also loads it for `--models`, `--model` or `--case`, and beside a gaudi-models.yaml.
A test that takes `output_case`, or the fixture of another gate, runs once for each selected case.
"""

_PARTS = ("first", "options", "cases", "collecting", "verdicts", "contract", "parts", "report")
pytest_plugins = [f"gaudi_models.plugin.{part}" for part in _PARTS]
