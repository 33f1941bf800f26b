"""The arrays that a step works on.

Axes, everywhere in jaxft: R rows, T tokens in a row, Q queries, K keys, H query heads, G key-value
heads, D the size of a head, E the model's width, V the vocabulary, L layers, S decoding slots,
P tokens in a tuned prefix, C keys that were computed before a row, X experts, A those that a token uses.
"""

from typing import Any, NamedTuple


class Batch(NamedTuple):
    """Rows of prefix trees in pre-order. Query i sees key j when j <= i < visible_until[j].

    The examples `a b C` and `a b D E` (capitals are trained) in a row of 6:

        tokens          a b C D E .
        positions       0 1 2 2 3 0
        visible_until   5 5 3 5 5 0
        target_index    1 1 3 0 0 0      the hidden state that predicts ...
        target_token    C D E . . .      ... this token
        target_weight   1 1 1 0 0 0      in this many examples
        holders         2 2 1 1 1 0      the examples that each token is part of

    A token is the target of at most one entry, so T entries always suffice. Used entries come first.
    For T5, whose decoder runs over that list, it is cut to what the rows need.

    A token on which an activated adapter is off is written `~id`, which is negative. So it differs from the
    same token with the adapter on, and no tree shares the two.
    """

    tokens: Any  # [R, T]
    positions: Any  # [R, T]
    visible_until: Any  # [R, T]
    target_index: Any  # [R, T]
    target_token: Any  # [R, T]
    target_weight: Any  # [R, T], float32
    holders: Any  # [R, T], float32
    row_index: Any  # [R], the row's place in its step, which keys dropout on any mesh
    prefix_index: Any  # [R], the tuned prefix that the row's examples follow
