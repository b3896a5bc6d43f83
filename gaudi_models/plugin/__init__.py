"""The suite as a pytest plugin. Load it with `pytest_plugins = ["gaudi_models.plugin"]`.

A test that takes `output_case`, or the fixture of another gate, runs once for each selected case.
"""

pytest_plugins = [
    f"gaudi_models.plugin.{part}" for part in ("first", "options", "cases", "verdicts", "contract", "parts", "report")
]
