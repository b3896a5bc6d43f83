"""One run, judged by the suite and by the checks that projects usually rely on."""

import time
from dataclasses import dataclass
from statistics import fmean

from gaudi_models.engines.workers import jobs
from gaudi_models.engines.workers.pool import RankCrash
from gaudi_models.suite.gates.ranks import ranks_for
from gaudi_models.suite.reference.model import load_reference
from gaudi_models.suite.reference.search import searched_tokens
from gaudi_models.suite.results import Outcome, Status
from gaudi_models.suite.samples.specs import SMALL
from gaudi_models.suite.session import crashed

CHECKS = ("suite", "throughput", "text", "top 5", "lm-eval")
SLOWEST = 0.95  # of the stored throughput, as in optimum-habana's tests
LOWEST_SCORE = 0.94  # of the stored accuracy
EVAL_TASKS = ("lambada_openai", "piqa")


@dataclass(frozen=True)
class Run:
    outcome: Outcome
    tokens_per_second: float = 0.0
    same_text: bool = False
    within_top_5: bool = False

    def alarms(self, stored_speed):
        """By check. None where a check has nothing to compare with."""
        return {
            "suite": self.outcome.status is not Status.PASS,
            "throughput": stored_speed and self.tokens_per_second < SLOWEST * stored_speed,
            "text": not self.same_text,
            "top 5": not self.within_top_5,
        }


def serve_timed(setup: jobs.Setup, forced: list[jobs.ForcedRequest]) -> tuple[jobs.Served, float]:
    """`jobs.serve_forced`, and the seconds that its requests took, loading and warm-up aside."""
    engine, observations, seconds = jobs.loaded.new_engine(setup), [], 0.0
    for index in jobs.warmed(engine, [each.request for each in forced]):
        started = time.perf_counter()
        observations.append(engine.observe(forced[index]))
        seconds += time.perf_counter() - started
    return jobs.Served.by(engine, observations), seconds


def run_once(case):
    """A forced run and a free one are the same up to the first mismatch, which is all that text and top 5 read."""
    try:
        ranks = case.call(serve_timed, case.setup, [asked.forced() for asked in case.expected])
        outcome = case.judge_forced([served for served, _ in ranks])
    except RankCrash as crash:
        return Run(crashed(crash))  # every check sees a crash
    served, seconds = ranks[0]
    tokens = sum(each.steps * len(each.rows) for each in served.observations)
    greedy = [
        list(zip(asked.rows, observation.rows, strict=True))
        for asked, observation in zip(case.expected, served.observations, strict=True)
        if asked.request.sampling is None  # neither check can be applied to draws
    ]
    same_text = all(
        _first_mismatch(*rows[0]) is None and rows[0][0].token_ids == rows[0][1].token_ids for rows in greedy
    )
    return Run(outcome, tokens / seconds, same_text, all(_within_top_5(*pair) for rows in greedy for pair in rows))


def search_once(case):
    """The best answer to the first prompt, beside transformers'. The top-5 rule cannot follow a search."""
    request = case.expected[0].request
    case.call(jobs.serve_freely, case.setup, request)  # loads and warms up
    started = time.perf_counter()
    rows = case.call(jobs.serve_freely, case.setup, request)[0]
    speed = sum(map(len, rows)) / (time.perf_counter() - started)
    wanted = searched_tokens(load_reference(case.checkpoint), request, request.prompts[0])
    return Run(Outcome(Status.PASS, "not judged here"), speed, rows[0] == wanted[0], within_top_5=True)


def _first_mismatch(reference, observed):
    pairs = enumerate(zip(reference.token_ids, observed.chosen, strict=False))
    return next((step for step, (wanted, chosen) in pairs if wanted != chosen), None)


def _within_top_5(reference, observed):
    """vLLM's rule: at the first mismatch, each side's token is among the other's five most likely."""
    if (step := _first_mismatch(reference, observed)) is None:
        return True
    top, figures = list(reference.top_logprobs[step]), observed.logprobs[step]
    ahead = sum(not figure <= figures[0] for figure in figures[1:])  # among the reference's top 20
    return observed.chosen[step] in top[:5] and ahead < 5


def lm_eval_alarm(suite, case, rows, plant=None):
    """Whether a task's accuracy falls more than 6% below the stored reference's, on the same questions."""
    source, data = SMALL["llama"], suite.settings.eval_data  # the other small checkpoints are derived from it
    stored = suite.references.stored.scores(source, suite.references.checkpoint(source), data).tasks
    setup, call = ranks_for(suite.scenario(case), suite.references, suite.with_fault(plant).workers)

    def falls(task):
        answers = call(jobs.evaluate, setup, [task], rows, None, data)[0][1][task]
        return _accuracy(answers) < LOWEST_SCORE * _accuracy(stored[task][:rows])

    try:
        return any(map(falls, EVAL_TASKS))
    except RankCrash:
        return True


def _accuracy(answers):
    return fmean(answer.correct["acc"] for answer in answers)
