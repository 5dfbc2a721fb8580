"""Describes a ragged product with quantized matrices.

Take the sum over all rows of `outputs[row] @ W @ inputs[row]`, where W is the matrix of the row's
group. It is linear in each of `inputs`, `outputs`, the scales, and the values if they are floats.
The primitive gets three of them, and gives that sum's gradient in the fourth:

    the result is   for
    outputs         the product itself, which sums over a matrix's inputs
    inputs          the rows' gradient, which sums over its outputs
    scales, values  their own gradients

So each is a transpose of the others. `sizes`, `local_groups` and `bias` are as in `_ragged.layout`.
"""

from typing import Any, Literal, NamedTuple

import jax
import numpy as np

from jax_halfops._quantized.matrices import Encoding, Quantized
from jax_halfops._ragged import layout as ragged

Role = Literal["inputs", "outputs", "values", "scales"]
ROLES: tuple[Role, ...] = "inputs", "outputs", "values", "scales"
Operands = dict[str, Any]  # By role, with "sizes", "local_groups", and perhaps "zeros" and "bias".
PER_MATRIX = "values", "scales", "zeros", "bias"


class Spec(NamedTuple):
    result: Role
    encoding: Encoding
    dtype: np.dtype  # Of the result.
    precision: Any

    @property
    def gives_rows(self) -> bool:
        return self.result in ("inputs", "outputs")

    @property
    def rows(self) -> Role:
        """An operand with a row for each row of the product."""
        return "outputs" if self.result == "inputs" else "inputs"

    @property
    def as_ragged(self) -> ragged.Spec:
        kinds = {"outputs": ragged.Kind.TRANSPOSED, "inputs": ragged.Kind.PLAIN}
        kind = kinds.get(self.result, ragged.Kind.WEIGHT_GRADIENT)
        return ragged.Spec(kind, self.dtype, self.precision)

    def matrices(self, x: Operands) -> Quantized:
        """With a bare type for the array that is the result."""
        if not self.gives_rows:
            x = x | {self.result: jax.ShapeDtypeStruct(self.result_shape(x), self.dtype)}
        return self.encoding.holding(x["values"], x.get("scales"), x.get("zeros"))

    def result_shape(self, x: Operands) -> tuple[Any, ...]:
        if self.gives_rows:
            return x[self.rows].shape[0], self.matrices(x).shape[1 + (self.result == "inputs")]
        outputs, inputs = x["outputs"].shape[1], x["inputs"].shape[1]
        if self.result == "scales":
            outputs = self.encoding.outputs.count(outputs)
            inputs = self.encoding.inputs.count(inputs)
        return *x["local_groups"].shape, outputs, inputs
