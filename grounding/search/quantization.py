"""Vectors as int8 codes, from which a query's maximum score is bounded without error.

A vector is offsets + scales * (codes + error). So its product with a query q is at most
q @ offsets + (q * scales) @ codes + |q * scales| * |error|, by the Cauchy-Schwarz inequality.
"""

import math

import numpy as np

from vidground.grounding.inference.span_proposals import Float32Array
from vidground.grounding.search.index_files import Bytes

MAX_CODE = 127
BLOCK_ELEMENTS = 1 << 17  # converted to float32 at a time, so that they stay in the CPU's cache
# These cover the rounding of the exact score, which zero-shot search computes in float16.
RELATIVE_TOLERANCE = 1e-3
ABSOLUTE_TOLERANCE = 1e-4
HEADER_BYTES = 8


def quantize_vectors(vectors: Float32Array, biases: Float32Array | None = None) -> bytes:
    """Serialize `vectors` (P, E) and their `biases` (P,), which default to 0."""
    if not len(vectors):
        return bytes(HEADER_BYTES)
    minima, maxima = vectors.min(axis=0), vectors.max(axis=0)
    offsets, scales = (maxima + minima) / 2, np.maximum((maxima - minima) / (2 * MAX_CODE), 1e-7)
    errors = vectors - offsets
    errors /= scales
    codes = np.rint(errors).clip(-MAX_CODE, MAX_CODE)
    errors -= codes
    max_error_norm = np.sqrt(np.einsum("pe,pe->p", errors, errors).max())
    biases = np.zeros(len(vectors), np.float32) if biases is None else biases
    parameters = np.hstack([max_error_norm, offsets, scales, biases]).astype(np.float32)
    parts = np.array(vectors.shape, np.int32), parameters, codes.astype(np.int8)
    return b"".join(part.tobytes() for part in parts)


def compute_upper_bound(data: Bytes, query: Float32Array) -> float:
    """Return at least the maximum of `vectors @ query + biases`, or -inf without vectors."""
    count, width = data[:HEADER_BYTES].view(np.int32).tolist()
    if not count:
        return -math.inf
    codes_start = HEADER_BYTES + 4 * (1 + 2 * width + count)
    parameters = data[HEADER_BYTES:codes_start].view(np.float32)
    codes = data[codes_start : codes_start + count * width].view(np.int8).reshape(count, width)
    weights = query * parameters[1 + width : 1 + 2 * width]
    scores, block_rows = np.empty(count, np.float32), BLOCK_ELEMENTS // width + 1
    for start in range(0, count, block_rows):
        block = slice(start, start + block_rows)
        np.dot(codes[block].astype(np.float32), weights, out=scores[block])
    scores += parameters[-count:]
    bound = float(scores.max() + query @ parameters[1 : 1 + width])
    bound += float(parameters[0]) * math.sqrt(weights @ weights)
    return bound + RELATIVE_TOLERANCE * abs(bound) + ABSOLUTE_TOLERANCE
