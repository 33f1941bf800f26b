"""A step over constant prefixes that has sizes and no data, which is all that its memory depends on."""

from jaxft.data.constant import ConstantStream
from jaxft.training.constant_prefixes import ConstantProcedure


def over_prefixes(count: int) -> ConstantProcedure:
    """A step over so many prefixes of 3,000 tokens, of which a row follows nine."""
    stream = object.__new__(ConstantStream)
    vars(stream).update(
        row_length=4544,
        keys_in_a_row=27136,
        prefixes=[None] * count,
        stored_tokens=lambda: 3000 * count,
        most_in_a_microbatch=lambda train, _: (27000 * train.rows_per_step // train.parts, 1),
    )
    return ConstantProcedure(stream)
