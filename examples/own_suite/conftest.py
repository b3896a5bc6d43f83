pytest_plugins = ["gaudi_models.plugin"]
