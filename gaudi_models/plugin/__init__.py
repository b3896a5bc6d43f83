"""The suite as a pytest plugin. Load it with `pytest_plugins = ["gaudi_models.plugin"]`.

A test that takes `output_case`, `eval_case` or `throughput_case` runs once for each selected case.
"""

pytest_plugins = ["gaudi_models.plugin.options", "gaudi_models.plugin.cases", "gaudi_models.plugin.results"]
