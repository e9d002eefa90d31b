"""How PyTorch's NCCL finds its peers. Its sums are tested by training, in tests/gpu."""

import socket

import pytest

dist = pytest.importorskip("torch.distributed")


@pytest.mark.parametrize("other_host", ["127.0.0.1", "elsewhere"])
def test_the_ranks_share_a_store_on_one_host_and_on_several(other_host, monkeypatch):
    from gpujobs.comm.torch_nccl import open_store

    def on_loopback(host, port, store=dist.TCPStore, **options):
        if options.get("is_master"):
            listener = socket.create_server(("127.0.0.1", port))
            port, options["master_listen_fd"] = listener.getsockname()[1], listener.detach()
        return store(host, port, **options)

    monkeypatch.setattr(dist, "TCPStore", on_loopback)
    of_first = {"start NCCL": "127.0.0.1"}
    first, second = (
        open_store(rank, lambda call, own: [of_first.setdefault(call, own), other_host]) for rank in (0, 1)
    )
    first.set("id", "42")
    assert second.get("id") == b"42"
    assert isinstance(second, dist.FileStore) == (other_host == "127.0.0.1")
