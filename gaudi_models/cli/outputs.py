"""The files that a command is asked to write, checked before it does any work."""

import argparse
import os
from pathlib import Path

from gaudi_models.base.files import holds, refuse_to_overwrite
from gaudi_models.base.fp8_config import CONFIG_VARIABLE
from gaudi_models.base.records import format_mark
from gaudi_models.errors import OptionError

_INPUTS = (
    "model model_name_or_path peft_model quant_config chat_template prompt_file dataset_name samples metadata "
    "eval_data baselines recorded earlier prompts models eval_card"
)
_RECORDING = r'\A\{"version":\d+,.*"token_ids":'
_EVAL_RESULT = r'(?s)\A\{\s*"results":.*"args":'


def check_outputs(args: argparse.Namespace) -> None:
    """A file is replaced only if it is no input, and if the same command wrote it."""
    given = [getattr(args, name, None) for name in _INPUTS.split()] + [os.environ.get(CONFIG_VARIABLE)]
    inputs = [os.path.expanduser(each) for each in given if isinstance(each, str)]
    outputs = _outputs(args)
    places = [Path(os.path.realpath(path)) for path, _ in outputs]
    for (named, mark), place in zip(outputs, places, strict=True):
        path = place if ".." in named.parts else named  # a folder on the way may not exist yet
        if places.count(place) > 1:
            raise OptionError(f"cannot write {path} twice; name another output")
        refuse_to_overwrite([path], [each for each in inputs if os.path.isfile(each)])
        if os.path.isfile(path) and not holds(path, mark):
            refuse_to_overwrite([path], inputs)  # only for its message: an earlier output may lie in an input folder
            if path.stat().st_size:
                raise OptionError(f"cannot write {path}: this command did not write the file that is there; move it")
        baselines = getattr(args, "baselines", None)
        if baselines and place.parent.parent == Path(os.path.realpath(baselines)) != Path.cwd():
            raise OptionError(f"cannot write {path}: it is part of the input {args.baselines}; name another output")


def _outputs(args: argparse.Namespace) -> list[tuple[Path, str]]:
    """Each with a pattern that such a file holds."""
    trace, outputs = format_mark("gaudi-models/trace"), []
    if args.command == "eval":
        outputs.append((Path(args.output_file), _EVAL_RESULT))
    if args.command == "trace" and args.output and not args.diff:
        outputs.append((Path(args.output), trace))
    if args.command == "generate" and args.record:
        outputs.append((Path(args.record), _RECORDING))
    if args.command == "check" and args.record:
        outputs.append((Path(args.record), format_mark("gaudi-models/traffic")))
    if args.command == "generate" and args.output_dir:
        outputs.append((Path(args.output_dir, "results.json"), format_mark("gaudi-models/results")))
        if args.debug:
            outputs.append((Path(args.output_dir, "trace.json"), trace))
    if args.command == "report" and args.merge:
        outputs.append((Path(args.report_dir or "reports", "run.json"), format_mark("gaudi-models/run")))
    return outputs
