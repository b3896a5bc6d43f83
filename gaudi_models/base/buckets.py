"""Bucket arithmetic: which static shapes serve a request.

A row's cache slots hold left padding, then its prompt, then the new tokens. All rows of a batch
write the same slot at each step.
"""

from dataclasses import dataclass

from gaudi_models.base.options import RunOptions
from gaudi_models.base.request import Envelope, Request

EVAL_BUCKETS = (16, 32, 64, 128, 189, 284, 384)


def round_up(length: int, bucket_size: int) -> int:
    return -(-length // bucket_size) * bucket_size


@dataclass(frozen=True)
class ShapePlan:
    prefill_width: int  # the padded prompts, filled up on the right
    total: int  # slots that the last step may see
    bucket_size: int
    grows: bool  # external bucketing: the cache itself grows bucket by bucket

    def span(self, used: int) -> int:
        """Slots that attention runs over when `used` of them are filled."""
        return round_up(used, self.bucket_size) if self.bucket_size else self.total

    def capacity(self, used: int) -> int:
        """Slots that the cache has when `used` of them are filled."""
        return self.span(used) if self.grows else self.total


def plan_shapes(request: Request, options: RunOptions, warmed: Envelope | None = None) -> ShapePlan:
    """A request inside the warmed envelope takes that envelope's shapes, so nothing is compiled anew."""
    width = request.prompt_width
    total = width + request.decode_steps
    bucket = options.bucket_size
    if warmed is not None and warmed.batch_size == len(request.prompts) and width <= warmed.prompt_width:
        total = max(total, warmed.prompt_width + warmed.request(1, warmed.max_new_tokens).decode_steps)
        if not bucket:
            width = warmed.prompt_width
    if bucket:
        width, total = round_up(width, bucket), round_up(total, bucket)
    return ShapePlan(width, total, bucket, grows=bucket > 0 and not options.bucket_internal)
