"""A plug-in that puts the fault that PLANTED_FAULT names into vllm-gaudi, as it starts."""

import os

import torch


def install():
    globals()[os.environ["PLANTED_FAULT"]]()


def reads_the_first_blocks():
    """As before its pull request 1546."""
    from vllm_gaudi.attention.backends import hpu_attn

    hpu_attn._set_fetch_by_id = lambda cache, value: None


def second_mlp_too_large():
    from vllm.model_executor.models.llama import LlamaMLP

    right = LlamaMLP.forward
    LlamaMLP.forward = lambda self, x: right(self, x) * (1.5 if ".1." in self.down_proj.prefix else 1)


def calls_an_unknown_op():
    from vllm_gaudi.extension import ops

    ops.pipelined_pa = lambda *args, **more: torch.ops.hpu.softmax_of_tomorrow(*args)


def warms_up_no_decode():
    from vllm_gaudi.v1.worker.hpu_model_runner import HPUModelRunner

    right = HPUModelRunner.warmup_graphs
    HPUModelRunner.warmup_graphs = lambda self, buckets, is_prompt, *rest: right(
        self, buckets if is_prompt else buckets[:1], is_prompt, *rest
    )
