"""The flags that `generate` and `eval` share, with optimum-habana's names and defaults."""

import argparse
import os
from pathlib import Path

from gaudi_models.base import limits
from gaudi_models.base.flags import options_of
from gaudi_models.base.fp8_config import CONFIG_VARIABLE, read_fp8_config
from gaudi_models.base.options import DTYPES, FUSED_OPS, RunOptions
from gaudi_models.cli.parsing import add_device, add_flag, add_gaudi_flags, add_switch, at_least, emulation
from gaudi_models.cli.refused import add_refused, refuse_unsupported
from gaudi_models.devices.choosing import resolve_device
from gaudi_models.errors import OptionError, first_broken
from gaudi_models.inputs.adapters import Adapter
from gaudi_models.inputs.checkpoint import Checkpoint
from gaudi_models.suite.samples.specs import ModelSpec, named_spec

_INSISTING = {name: f"load_quantized_model_with_auto{name}" for name in ("gptq", "awq")}


def add_model_flags(parser: argparse.ArgumentParser, required: bool = True) -> None:
    group = parser.add_argument_group("model")
    add_flag(group, "--model_name_or_path", "--model", required=required, metavar="M", help="a hub name or a folder")
    add_flag(group, "--model_revision", default="main", help="the hub revision")
    add_flag(group, "--token", help="a hub token; HF_TOKEN works too")
    add_switch(group, "--trust_remote_code", "let the checkpoint run its own code, where transformers needs it")
    add_switch(group, "--trust_remote_code_tokenizer", "let only the tokenizer run its own code")
    add_flag(group, "--peft_model", metavar="ADAPTER", help="LoRA or prefix tuning, as PEFT saved it")
    add_device(group)
    add_switch(group, "--bf16", "bfloat16 in place of float32")
    add_flag(group, "--dtype", choices=DTYPES, help="default: float32, or bfloat16 with --bf16")
    add_flag(group, "--batch_size", type=at_least(1, limits.ROWS), default=1)
    add_flag(group, "--seed", type=int, default=27, help="for sampling")

    group = parser.add_argument_group("attention")
    add_switch(group, "--use_flash_attention", "the device's fused attention")
    add_switch(group, "--flash_attention_causal_mask", "in prefill, the kernel's causal flag in place of a mask")
    add_switch(group, "--flash_attention_recompute", "in prefill, do not keep the probabilities (torch never does)")
    add_flag(
        group,
        "--flash_attention_fast_softmax",
        nargs="?",
        const=True,
        type=_boolean,
        metavar="BOOL",
        help="Gaudi's approximate softmax",
    )
    add_flag(group, "--attn_implementation", default="eager", help="eager, or sdpa for --use_flash_attention")
    add_switch(group, "--attn_softmax_bf16", "round scores to bf16; this ruins models with large scores")
    add_switch(group, "--sdp_on_bf16", "let torch's fallback SDPA kernel reduce in bf16")

    group = parser.add_argument_group("quantisation")
    add_flag(group, "--quant_config", metavar="FILE", help=f"measure for FP8, or run in it (or set {CONFIG_VARIABLE})")
    add_switch(group, "--flash_attention_fp8", "flash attention multiplies in FP8 too")
    for name, flag in _INSISTING.items():
        add_switch(group, f"--{flag}", f"insist on {name.upper()}; such a checkpoint loads without it too")

    group = parser.add_argument_group("static shapes")
    add_switch(group, "--use_kv_cache", "without it, every step runs the whole text again")
    add_switch(group, "--reuse_cache", "allocate the cache once, not for each request")
    add_flag(group, "--bucket_size", type=at_least(-1), default=-1, help="grow shapes in steps of this size")
    add_switch(group, "--bucket_internal", "keep one cache, and attend over the current bucket of it")
    add_switch(group, "--trim_logits", "in prefill, compute logits for the last token only")
    add_switch(group, "--reduce_recompile", "prepare inputs on the host, as is always done")

    group = parser.add_argument_group("graphs")
    add_switch(group, "--use_hpu_graphs", "capture steps and replay them", "--use_graphs")
    add_switch(group, "--limit_hpu_graphs", "leave prefill uncaptured")
    add_switch(group, "--torch_compile", "compile each kind of layer")
    add_switch(group, "--regional_compile", "layer by layer, as --torch_compile always does")
    add_switch(group, "--force_static_compile", "compile each length apart, as is always done on a Gaudi")

    group = parser.add_argument_group("Gaudi")
    add_gaudi_flags(group, default_mode="PT_HPU_LAZY_MODE, else lazy for graphs, else eager")
    add_flag(group, "--plain_ops", nargs="+", choices=FUSED_OPS, default=[], help="plain torch for these fused ops")

    group = parser.add_argument_group("several ranks")
    add_flag(group, "--world_size", type=at_least(1, limits.RANKS), metavar="N", help="start N ranks on this host")
    add_flag(
        group,
        "--parallel_strategy",
        choices=("none", "tp", "ep"),
        default="none",
        help="under a launcher, none joins the ranks through DeepSpeed and tp through torch.distributed",
    )
    add_flag(group, "--local_rank", type=int, default=0, help="set by launchers; LOCAL_RANK overrides it")
    for name, phase in (("--attn_batch_split", "prefill"), ("--decode_attn_batch_split", "decode")):
        text = f"in {phase}, run attention on N parts of the batch, each beside the last one's all-reduce"
        add_flag(group, name, type=at_least(1), default=1, metavar="N", help=text)
    add_switch(group, "--verbose_workers", "print on every rank")
    add_refused(parser)


def run_options(args: argparse.Namespace) -> RunOptions:
    refuse_unsupported(args)
    flash = args.use_flash_attention or args.attn_implementation == "sdpa"
    for name in ("flash_attention_recompute", "flash_attention_fast_softmax"):
        if getattr(args, name) and not flash:
            raise OptionError(f"--{name} needs --use_flash_attention")
    dtype = args.dtype or ("bfloat16" if args.bf16 else "float32")
    rules = (
        (args.attn_implementation in ("eager", "sdpa"), "--attn_implementation must be eager or sdpa"),
        (args.parallel_strategy != "ep", "--parallel_strategy ep is not supported: tp shards every expert"),
        (args.torch_compile or not args.regional_compile, "--regional_compile needs --torch_compile"),
        (args.bucket_size > 0 or not args.reduce_recompile, "--reduce_recompile needs a positive --bucket_size"),
        (dtype == "bfloat16" or not args.sdp_on_bf16, "--sdp_on_bf16 needs --bf16"),
        (not args.bf16 or args.dtype in (None, "bfloat16"), f"--bf16 contradicts --dtype {args.dtype}"),
    )
    if message := first_broken(*rules):
        raise OptionError(message)
    device, quant_config = resolve_device(args.device), args.quant_config or os.environ.get(CONFIG_VARIABLE)
    return options_of(
        vars(args),
        device=device,
        dtype=dtype,
        bucket_size=max(args.bucket_size, 0),
        plain_ops=tuple(args.plain_ops),
        fp8=read_fp8_config(Path(quant_config).expanduser()) if quant_config else None,
        adapter=str(Adapter.find(args.peft_model, args.token).folder) if args.peft_model else "",
        input_embeds=getattr(args, "input_embeds", False) is True,  # `eval` parses it as a list, to refuse it.
        **emulation(args, device),
    )


def flagged_spec(flags: argparse.Namespace) -> ModelSpec:
    name, trusts_code = flags.model_name_or_path, flags.trust_remote_code
    if flags.token:
        os.environ["HF_TOKEN"] = flags.token  # so that no command that is printed holds it
    if flags.model_revision != "main":
        name = str(Checkpoint.find(name, flags.model_revision, code=trusts_code).folder)
    return named_spec(name, trusts_code)


def check_format_flags(args: argparse.Namespace, checkpoint: Checkpoint) -> None:
    for name, flag in _INSISTING.items():
        if getattr(args, flag) and checkpoint.quantization != name:
            raise OptionError(f"--{flag}: {checkpoint.folder} holds no {name.upper()} weights")


def _boolean(text: str) -> bool:
    if text.lower() not in ("true", "false", "1", "0", "yes", "no"):
        raise argparse.ArgumentTypeError("expected true or false")
    return text.lower() in ("true", "1", "yes")
