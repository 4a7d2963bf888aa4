import threading

import pytest
import torch

from plantppl.threads import map_in_threads


@pytest.mark.parametrize("thread_count", [1, 2])
def test_thread_map_uses_torch_thread_count_and_preserves_order(thread_count, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: thread_count)
    barrier = threading.Barrier(thread_count, timeout=20)

    def get_item_and_thread_id(item):
        barrier.wait()
        return item, threading.get_ident()

    items, thread_ids = zip(*map_in_threads(get_item_and_thread_id, range(100)), strict=True)
    assert items == tuple(range(100)) and len(set(thread_ids)) == thread_count
