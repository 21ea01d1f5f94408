"""The norm, RoPE, the Hadamard transform, and the rows that they make."""

import math

import numpy as np


def rms(m, x):
    eps = m.config.rms_norm_eps
    if m.errs("an eps of 1e-5"):
        eps = 1e-5
    if m.errs("the mean is taken off"):
        x = x - x.mean(axis=-1, keepdims=True)
    squares = (x.astype(np.float16) ** 2).astype(m.float) if m.errs("squares in float16") else x * x
    mean = m.sum(squares, -1, keepdims=True) / x.shape[-1]
    return x / (np.sqrt(mean) + eps) if m.errs("eps outside the root") else x / np.sqrt(mean + eps)


def norm(m, x, weight):
    return m.to_activation(rms(m, x) * (1 + weight if m.errs("the norm's weight is 1 + w") else weight))


def frequencies(m, compressed):
    config = m.config
    dims = config.qk_rope_head_dim
    theta = config.compress_rope_theta if compressed and not m.errs("the plain base of RoPE") else config.rope_theta
    pairs = np.arange(dims // 2)
    plain = theta ** (-2 * pairs / dims)
    if not (compressed or m.errs("YaRN in every layer")) or not config.original_seq_len or m.errs("no YaRN"):
        return plain
    fast, slow = (
        dims * math.log(config.original_seq_len / (2 * math.pi * turns)) / (2 * math.log(theta))
        for turns in (config.beta_fast, config.beta_slow)
    )
    if not m.errs("YaRN's ramp is not rounded"):
        fast, slow = max(math.floor(fast), 0), min(math.ceil(slow), dims - 1)
    ramp = np.clip((pairs - fast) / (slow - fast), 0, 1)
    return plain * (1 - ramp) + plain / config.rope_factor * ramp


def rotate(m, x, positions, compressed):
    """The angles have the machine's type, and so differ from the golden's in their last bits."""
    positions = np.asarray(positions)
    if m.errs("positions in 16 bits"):
        positions = positions.astype(np.uint16)
    angles = positions.astype(m.float)[:, None] * frequencies(m, compressed).astype(m.float)
    turn = np.expand_dims(np.exp(1j * angles), tuple(range(1, x.ndim - 1)))
    if m.errs("YaRN scales sine and cosine") and compressed:
        turn = turn * (1 + 0.1 * math.log(m.config.rope_factor))
    dims = m.config.qk_rope_head_dim
    start = 0 if m.errs("RoPE on the first dims") else x.shape[-1] - dims
    first = start + np.arange(0, dims, 2)
    second = first + 1
    if m.errs("RoPE pairs the two halves"):
        first = start + np.arange(dims // 2)
        second = first + dims // 2
    turned = (x[..., first] + 1j * x[..., second]) * turn
    x = x.copy()
    x[..., first] = m.to_activation(turned.real)
    x[..., second] = m.to_activation(turned.imag)
    return x


def rope(m, x, positions):
    return rotate(m, x, positions, False), rotate(m, x, positions, True)


def hadamard(m, x):
    matrix = np.ones((1, 1), m.float)
    while len(matrix) < x.shape[-1]:
        matrix = np.block([[matrix, matrix], [matrix, -matrix]])
    if m.errs("Hadamard's rows in sequency order"):
        matrix = matrix[np.argsort((np.diff(matrix) != 0).sum(axis=1))]
    return m.to_activation(m.matmul(x, matrix) * (1 if m.errs("Hadamard is not scaled") else len(matrix) ** -0.5))


def kv_rows(m, x, positions, compressed):
    x = rotate(m, x, positions, compressed)
    packed = x.shape[-1] - (0 if m.errs("the rotary dims are rounded too") else m.config.qk_rope_head_dim)
    return np.concatenate([m.quantize(x[:, :packed], m.row_format), x[:, packed:]], axis=1)


def window_rows(m, kv, weight, positions):
    return tuple(kv_rows(m, norm(m, kv, weight), positions, compressed) for compressed in (False, True))


def index_queries(m, q, positions):
    if m.errs("the indexer's queries are normed"):
        q = m.to_activation(rms(m, q))
    if m.errs("Hadamard before RoPE"):
        return m.quantize(rotate(m, hadamard(m, q), positions, True), m.key_format)
    q = rotate(m, q, positions, True)
    return m.quantize(q if m.errs("no Hadamard") else hadamard(m, q), m.key_format)
