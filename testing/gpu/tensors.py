"""Moves pages between tensors with the Python package: tensors.py native|expandable ..."""

import os
import sys

import torch

import multirail

PAGES = 64


def check_pages(ours: multirail.Agent, theirs: multirail.Agent, words: int, *devices: str) -> None:
    def place(tensor: torch.Tensor, device: str) -> torch.Tensor:
        return tensor.pin_memory() if device == "pinned" else tensor.to(device)

    numbers = torch.randint(1 << 30, (PAGES, words), dtype=torch.int32)
    zeroes = torch.zeros_like(numbers)
    source, copy = place(numbers, devices[0]), place(zeroes.clone(), devices[0])
    cache = place(zeroes, devices[1])
    torch.cuda.synchronize()
    pages, shuffled = torch.arange(PAGES), torch.randperm(PAGES)
    with ours.register(source) as local, ours.register(copy) as back, theirs.register(cache) as far:
        assert [local.gpu, far.gpu] == [0 if it == "cuda" else None for it in devices]
        peer = ours.add_peer(theirs.address)
        remote = peer.region(far.descriptor)
        writing = peer.write(multirail.Batch().pages(local, pages, remote, shuffled), notify=b"in")
        assert theirs.notification().wait(30).data == b"in"
        assert torch.equal(cache.cpu()[shuffled], numbers), f"a write between {devices}"
        writing.wait()
        peer.read(multirail.Batch().pages(back, pages, remote, shuffled), timeout=30).wait()
        assert torch.equal(copy.cpu(), numbers), f"a read between {devices}"


def check_overrun(agent: multirail.Agent) -> None:
    tensor = torch.zeros(1, device="cuda")
    try:
        agent.register_address(tensor.data_ptr(), 1 << 36, tensor)
    except multirail.Error as error:
        assert "past the end of their GPU allocation" in str(error), error
    else:
        raise AssertionError("64 GiB were registered in a tensor of 4 bytes")


if __name__ == "__main__":
    # With expandable segments, a large tensor lies in several of CUDA's mappings.
    os.environ["PYTORCH_CUDA_ALLOC_CONF"] = f"expandable_segments:{sys.argv[1] == 'expandable'}"
    with multirail.Agent("ours") as ours, multirail.Agent("theirs") as theirs:
        for devices in [("cuda", "cuda"), ("cuda", "pinned"), ("cpu", "cuda")]:
            for words in (1, 4099):
                check_pages(ours, theirs, words, *devices)
        check_pages(ours, theirs, 100_003, "cuda", "cuda")
        check_overrun(ours)
