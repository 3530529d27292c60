"""NCCL's operations, with every element of their results checked."""

import torch
import torch.distributed as dist


def contribution(rank: int, rows: int, columns: int, seed: int) -> torch.Tensor:
    """Numbers that every rank can work out, and whose sums are exact."""
    generator = torch.Generator().manual_seed(1000 * seed + rank)
    numbers = torch.randint(1 << 20, (rows, columns), generator=generator, dtype=torch.int32)
    return numbers.cuda()


def expect(operation: str, actual: torch.Tensor, expected: torch.Tensor) -> None:
    if wrong := int((actual != expected).sum()):
        raise AssertionError(f"{operation}: {wrong} of {expected.numel()} elements are wrong")


def check_operations(rank: int, rank_count: int, columns: int, seed: int) -> None:
    # inputs[a][b] is what rank a has for rank b.
    inputs = torch.stack([contribution(r, rank_count, columns, seed) for r in range(rank_count)])
    ours = inputs[rank]
    sums = inputs.sum(dim=0, dtype=torch.int32)

    matrix = ours.clone()
    dist.all_reduce(matrix)
    expect("all_reduce", matrix, sums)

    matrix = ours.clone()
    dist.broadcast(matrix, src=0)
    expect("broadcast", matrix, inputs[0])

    matrix = torch.full_like(ours, -1)
    dist.all_gather_into_tensor(matrix.view(-1), ours[0])
    expect("all_gather", matrix, inputs[:, 0])

    matrix = torch.full_like(ours, -1)
    dist.all_to_all_single(matrix, ours)
    expect("all_to_all", matrix, inputs[:, rank])

    row = torch.full_like(ours[0], -1)
    dist.reduce_scatter_tensor(row, ours.view(-1))
    expect("reduce_scatter", row, sums[rank])

    row = torch.full_like(ours[0], -1)
    after, before = (rank + 1) % rank_count, (rank - 1) % rank_count
    ring = [dist.P2POp(dist.isend, ours[after], after), dist.P2POp(dist.irecv, row, before)]
    for work in dist.batch_isend_irecv(ring):
        work.wait()
    expect("send and recv", row, inputs[before, rank])
