"""CLIPSeg: its cases, which the plugin supplies, and then its parts and its command."""


def test_logits_and_masks(suite, segmentation_case, expect_pass):
    expect_pass(suite.check_segmentation(segmentation_case))


def test_throughput(suite, segmentation_throughput_case, expect_pass):
    expect_pass(suite.check_throughput(segmentation_throughput_case))
