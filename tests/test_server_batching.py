"""The batching of concurrent requests, with a function in place of the model."""

import asyncio

from hypothesis import given, settings
from hypothesis import strategies as st

from neuralkg_sf.server.batching import MAX_BATCH_ITEMS, Batcher


def submit_concurrently(requests):
    """Return each request's results or error, and the items of each call."""
    calls = []

    def divide_by_items(items, dividend):
        calls.append(items)
        return [dividend / item for item in items]

    async def submit_all():
        batcher = Batcher(divide_by_items)
        submissions = (batcher.submit(*request) for request in requests)
        return await asyncio.gather(*submissions, return_exceptions=True)

    return asyncio.run(submit_all()), calls


def test_requests_with_equal_options_share_call():
    assert submit_concurrently([([1], 8), ([2], 6), ([4, 8], 8)]) == (
        [[8], [3], [2, 1]],
        [[1, 4, 8], [2]],
    )


def test_batch_size_is_limited():
    _, calls = submit_concurrently([([1] * (MAX_BATCH_ITEMS // 2), 1)] * 3)
    assert list(map(len, calls)) == [MAX_BATCH_ITEMS, MAX_BATCH_ITEMS // 2]


@settings(max_examples=30)
@given(st.lists(st.tuples(st.lists(st.integers(0, 9), max_size=3), st.integers(1, 2)), max_size=9))
def test_each_request_gets_own_results_or_error(requests):
    for (items, dividend), result in zip(requests, submit_concurrently(requests)[0], strict=True):
        if 0 in items:
            assert isinstance(result, ZeroDivisionError)
        else:
            assert result == [dividend / item for item in items]
