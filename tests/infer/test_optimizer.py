import torch

from plantppl.infer.training import RunContext, Training, minimize_loss


def test_updates_match_torch_adam_with_clipping():
    actual, expected = (torch.tensor([1.0, -2.0], requires_grad=True) for _ in range(2))
    minimize_loss(lambda step: actual.pow(4).sum(), [actual], Training(steps=20, clip=5.0), RunContext())
    adam = torch.optim.Adam([expected], 0.02, betas=(0.9, 0.99))
    for _ in range(20):
        adam.zero_grad()
        expected.pow(4).sum().backward()
        torch.nn.utils.clip_grad_norm_([expected], 5.0)
        adam.step()
    torch.testing.assert_close(actual, expected)
