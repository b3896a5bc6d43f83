"""The gates. Each is a function of a scenario, the references and the workers, and returns an outcome."""
