"""The parts of `check` that record a server's traffic, and that judge a recording of either kind."""

import argparse
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from gaudi_models.base.files import prepare_file, printable, reports_folder
from gaudi_models.base.options import rounding_flaw
from gaudi_models.engines.flags import ENGINE_FLAGS
from gaudi_models.engines.recording import read_recording
from gaudi_models.errors import OptionError
from gaudi_models.report.judged import closing_lines
from gaudi_models.report.results import Declarations
from gaudi_models.report.writing import new_run
from gaudi_models.suite.cases.chosen import SPEC_FLAGS, asked_spec
from gaudi_models.suite.cases.listed import ListedModel
from gaudi_models.suite.cases.platform import Platform, refuse_quant_config
from gaudi_models.suite.results import Outcome, Result, Status, exit_status
from gaudi_models.suite.samples.specs import ModelSpec
from gaudi_models.suite.store.known import apply_known
from gaudi_models.suite.store.traffic import RecordedCase, RecordedTraffic, is_traffic, read_traffic, write_traffic

_OF_A_RECORDING = ("--trust_remote_code", "--engine_rounds")
_OF_A_RUN = ("hpu_mode", "emulated_card", "emulated_release", "world_size", "case_timeout", "report_dir", "record")


def record_traffic(args: argparse.Namespace, model: ListedModel) -> int:
    """The file is written after each case, and says of the others that they were not reached."""
    from gaudi_models.suite.session import temporary_suite

    if not model.platform.engine.client or model.gates != ("outputs",) or args.report_dir:
        raise OptionError("--record keeps a server's traffic and judges nothing, so it takes no tasks and no report")
    path, cases = prepare_file(Path(args.record), "--record"), model.cases["outputs"]
    unreached = {case.id: RecordedCase(case.workload) for case in cases}
    traffic = RecordedTraffic(model.platform.engine.name, model.platform.device, unreached)
    with temporary_suite(model.platform, deadline=args.case_timeout) as suite:
        for number, case in enumerate(cases, 1):
            print(f"{number}/{len(cases)}  {case.id}  ", end="", flush=True)
            traffic.cases[case.id] = recorded = suite.record(case)
            write_traffic(path, traffic)
            ending = f"{Status[recorded.status_name].value}: {recorded.summary}"
            print(printable("recorded" if recorded.exchange else ending), flush=True)
    print(f"\nNothing was held to the reference. Do that with: gaudi-models check --model M --recorded {path}")
    return exit_status(Status.PASS if each.exchange else Status[each.status_name] for each in traffic.cases.values())


def check_recorded(args: argparse.Namespace) -> int:
    path, flags = (
        Path(args.recorded),
        [flag[2:] for flag in (*ENGINE_FLAGS, *SPEC_FLAGS) if flag not in _OF_A_RECORDING],
    )
    names = ["models", *flags, *_OF_A_RUN, *([] if is_traffic(path) else ["baselines"])]
    given = [name for name in names if getattr(args, name, None)]
    if given or args.device != "auto":
        flag = (given[0] if given else "device").replace("_", "-")
        raise OptionError(f"--recorded runs no engine, so --{flag} has nothing to act on")
    refuse_quant_config("check")
    spec, rounds, results = asked_spec(args.model, args), None, []
    if args.engine_rounds is not None:
        rounds = tuple(sorted({word.strip() for word in args.engine_rounds.split(",")}))
        if flaw := rounding_flaw(rounds):
            raise OptionError(f"--engine-rounds {flaw}")
    for result in _of_traffic(args, spec, rounds) if is_traffic(path) else _of_rows(args, spec, rounds):
        name = "" if result.id == args.recorded else f"{result.id}  "
        print(printable(f"{name}{result.status.value}: {result.summary}\n{result.details}".rstrip()), flush=True)
        results.append(result)
    judged = replace(new_run(Platform(), Path.cwd()), results=results, interrupted=False)
    print(printable("\n".join(closing_lines(judged))))
    return judged.exit_status


def _of_rows(args: argparse.Namespace, spec: ModelSpec, rounds: tuple[str, ...] | None) -> Iterator[Result]:
    rows = read_recording(Path(args.recorded), spec.files(weights=False).vocab_size)
    if rounds is not None:
        if other := [line for line, row in rows.items() if row.engine_rounds and set(row.engine_rounds) != set(rounds)]:
            raise OptionError(f"{args.recorded}, line {other[0]}: its engine_rounds contradict --engine-rounds")
        rows = {line: replace(row, engine_rounds=rounds) for line, row in rows.items()}

    from gaudi_models.suite.gates.outputs.replay import judge_recording

    print(f"{args.recorded}: {len(rows)} rows of {args.model}, against transformers in fp32", flush=True)
    yield Result.of(args.recorded, "outputs", judge_recording(spec.files(), rows))


def _of_traffic(args: argparse.Namespace, spec: ModelSpec, rounds: tuple[str, ...] | None) -> Iterator[Result]:
    from gaudi_models.suite.gates.outputs.findings import Findings
    from gaudi_models.suite.gates.serving.gate import judge_case
    from gaudi_models.suite.session import outcome_of

    traffic = read_traffic(Path(args.recorded))
    known = Declarations.read(Path(args.baselines or "baselines"), bool(args.baselines), None)
    if rounds and any(each.engine_rounds and each.engine_rounds != rounds for each in traffic.cases.values()):
        raise OptionError(f"{args.recorded}: its engine_rounds contradict --engine-rounds")
    print(f"{args.recorded}: {len(traffic.cases)} cases of {args.model}, against transformers in fp32", flush=True)
    checkpoint = spec.files()

    def judged(case: RecordedCase) -> Outcome:
        case, findings = (
            replace(case, engine_rounds=rounds or case.engine_rounds),
            Findings(checkpoint, True, case.places),
        )
        return outcome_of(lambda: judge_case(case, findings, reports_folder()), lambda: None)

    for case_id, case in traffic.cases.items():
        outcome = apply_known(known.failures, judged(case), case_id, "outputs", traffic.engine, traffic.device, None)
        yield Result.of(case_id, "outputs", outcome)
