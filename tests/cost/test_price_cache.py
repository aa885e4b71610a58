"""A price does not depend on what was priced before. Ranks would otherwise cut a pipeline differently."""

import meshwright as mw
from meshwright.cost.pricing import _shared_cache
from tests import models


def test_a_plan_is_the_same_after_a_compiled_one():
    def step_time(compile):
        options = {"cluster": "1x2xH100", "mesh": mw.Mesh(dp=2), "search": False, "compile": compile}
        return mw.plan(models.llama(use_cache=False), models.tokens(), **options).step_time

    _shared_cache.cache_clear()
    alone = step_time(False)
    _shared_cache.cache_clear()
    step_time(True)
    assert step_time(False) == alone
