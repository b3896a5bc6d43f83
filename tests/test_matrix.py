"""The gates. The plugin supplies the cases; `pytest --help` lists the options that choose them."""


def test_outputs(suite, output_case, expect_pass):
    expect_pass(suite.check_outputs(output_case))


def test_lm_eval(suite, eval_case, expect_pass):
    expect_pass(suite.check_scores(eval_case))


def test_throughput(suite, throughput_case, expect_pass):
    expect_pass(suite.check_throughput(throughput_case))


def test_cost(suite, cost_case, expect_pass):
    expect_pass(suite.check_cost(cost_case))


def test_training(suite, training_case, expect_pass):
    expect_pass(suite.check_training(training_case))
