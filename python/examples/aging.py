"""A policy of your own, for any command:

twinfer simulate --set engine.policy=python/examples/aging.py:Aging --set policy.nanos_per_token=100000
"""

import twinfer


class Aging(twinfer.Policy):
    """Short prompts first, but a long one is overtaken only for so long."""

    def __init__(self, nanos_per_token: int = 100_000) -> None:
        self.nanos_per_token = nanos_per_token

    def rank(self, request: twinfer.Request) -> int:
        return request.arrival + self.nanos_per_token * request.prompt_len
