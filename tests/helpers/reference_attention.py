"""Dense float64 attention in PyTorch, with a mask built from ancestry rather than from `visible_until`."""

import numpy as np


def random_forest(generator, length, padding=0, branching=0.8):
    """Returns `visible_until`, positions, and for each token whether each other is it or its ancestor."""
    until, positions = np.zeros(length, np.int32), np.zeros(length, np.int32)
    ancestry, path = np.zeros((length, length), bool), []
    for index in range(length - padding):
        if generator.random() < min(0.2, 12 / length):
            path = path[: generator.integers(len(path) + 1) * (generator.random() < branching)]
        path = [*path, index]
        until[path], positions[index], ancestry[index, path] = index + 1, len(path) - 1, True
    return until, positions, ancestry


def within_window(visible, positions, window):
    return visible & (positions[..., :, None] - positions[..., None, :] < window) if window else visible


def dense_attention(query, key, value, visible, d_output, scale=None, soft_cap=None):
    """The output, and the gradients of query, key and value."""
    import torch  # Here, so that the rest serves where there is none.

    inputs = [torch.tensor(np.asarray(a, np.float64), requires_grad=True) for a in (query, key, value)]
    query, key, value = inputs
    key, value = (array.repeat_interleave(query.shape[2] // key.shape[2], dim=2) for array in (key, value))
    visible = torch.tensor(visible)[:, None]
    scores = torch.einsum("rqhd,rkhd->rhqk", query, key) * (scale or query.shape[-1] ** -0.5)
    scores = soft_cap * torch.tanh(scores / soft_cap) if soft_cap else scores
    weights = scores.masked_fill(~visible, -1e300).softmax(-1) * visible
    output = torch.einsum("rhqk,rkhd->rqhd", weights, value)
    output.backward(torch.tensor(np.asarray(d_output, np.float64)))
    return [output.detach().numpy(), *(array.grad.numpy() for array in inputs)]
