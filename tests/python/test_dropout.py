import pytest
import torch
from torch.utils.checkpoint import checkpoint

import anyattn
from reference import assert_gradients, assert_out, exact, leaves, operands


def kept(device="cpu", **options):
    """Returns the pattern for the default operands' sizes, which an identity for v lays bare."""
    q, k, _ = operands(device)
    identity = torch.eye(70, device=device).expand(2, 2, 70, 70)
    return anyattn.attention(q, k, identity, scale=0, **options).cpu() != 0


def test_both_passes_use_the_cpus_pattern(device):
    keep = kept(dropout=0.25, seed=3)
    assert 0.73 < keep.float().mean() < 0.77
    inputs = leaves(*operands(device))
    out, expected = anyattn.attention(*inputs, dropout=0.25, seed=3), exact(*inputs, keep=keep / 0.75)
    assert_out(out, expected)
    assert_gradients([out], [expected.out], inputs)


def test_every_bit_of_a_seed_counts_in_either_form(device):
    patterns = [kept(device, dropout=0.5, seed=seed) for seed in (0, 1, 2**32, 2**64 - 1)]
    assert len({pattern.numpy().tobytes() for pattern in patterns}) == 4
    for seed in (-1, torch.tensor(-1, device=device), torch.tensor([-1], dtype=torch.int32)):
        assert torch.equal(kept(device, dropout=0.5, seed=seed), patterns[3])


def test_without_a_seed_pytorchs_generator_decides(device):
    def draw(seed):
        torch.manual_seed(seed)
        return torch.stack([kept(device, dropout=0.5) for _ in range(2)])

    assert torch.equal(draw(1), draw(1))
    assert not torch.equal(draw(1), draw(2))
    assert not torch.equal(*draw(1))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_repeats_the_pattern(device, reentrant):
    def attend(*inputs):
        return anyattn.attention(*inputs, dropout=0.5, deterministic=True)

    def gradients(function):
        torch.manual_seed(1)
        inputs = leaves(*operands(device))
        function(*inputs).square().sum().backward()
        return [each.grad for each in inputs]

    recomputed = gradients(lambda *inputs: checkpoint(attend, *inputs, use_reentrant=reentrant))
    assert all(map(torch.equal, gradients(attend), recomputed))
