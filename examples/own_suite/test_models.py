"""A suite in a repository of your own. The plugin supplies the cases and the fixtures."""


def test_outputs(suite, output_case, expect_pass):
    expect_pass(suite.check_outputs(output_case))


def test_throughput(suite, throughput_case, expect_pass):
    expect_pass(suite.check_throughput(throughput_case))
