"""The arithmetic that the ports share: types, formats, sums, and the mistake that is planted."""

import dataclasses

import ml_dtypes
import numpy as np

import dsv4_jax as dsv4

E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


@dataclasses.dataclass(frozen=True)
class Format:
    codes: type
    largest: float
    block: int
    floor: float


FORMATS = {
    "fp8": Format(ml_dtypes.float8_e4m3fn, 448, 128, 1e-4),
    "fp8_rows": Format(ml_dtypes.float8_e4m3fn, 448, 64, 1e-4),
    "fnuz": Format(ml_dtypes.float8_e4m3fnuz, 240, 128, 1e-4),
    "mxfp8": Format(ml_dtypes.float8_e4m3fn, 448, 32, 0),
    "mxfp4": Format(ml_dtypes.float4_e2m1fn, 6, 32, 0),
}


@dataclasses.dataclass(frozen=True)
class Machine:
    config: dsv4.Config
    numerics: str = "release"
    index_format: str | None = None
    rounds_rows: bool = True
    float: type = np.float64
    """float32 also takes each sum backwards."""
    mistake: str | None = None
    is_fused: bool = False

    def errs(self, mistake):
        return mistake == self.mistake

    def fused(self):
        """The machine for steps whose roundings to bfloat16 a port may leave out. In float64 it does."""
        return dataclasses.replace(self, is_fused=self.float is np.float64)

    def call(self, function, inputs):
        with np.errstate(all="ignore"):
            return function(self, **{name: self._read(value) for name, value in inputs.items()})

    # Formats.

    @property
    def input_format(self):
        if self.errs("inputs in the other mode's blocks"):
            return "mxfp8" if self.numerics == "release" else "fp8"
        return {"release": "fp8", "mxfp8": "mxfp8", "exact": None}[self.numerics]

    @property
    def row_format(self):
        if self.errs("the last rounding is kept"):
            return "fp8_rows"
        if self.numerics == "exact" or not self.rounds_rows or self.errs("rows are not rounded"):
            return None
        return "fp8" if self.errs("rows in blocks of 128") else "fp8_rows"

    @property
    def key_format(self):
        if not self.rounds_rows or self.errs("rows are not rounded"):
            return None
        return self.index_format or (None if self.numerics == "exact" else "mxfp4")

    def _read(self, value):
        if not hasattr(value, "codes"):
            return value if np.issubdtype(value.dtype, np.integer) else value.astype(self.float)
        codes = value.codes
        if self.errs("FNUZ codes are read as E4M3"):
            codes = codes.view(ml_dtypes.float8_e4m3fn)
        if codes.dtype == np.int8:
            nibbles = [codes.view(np.uint8) & 15, codes.view(np.uint8) >> 4]
            if self.errs("the high nibble comes first"):
                nibbles.reverse()
            codes = E2M1[np.stack(nibbles, axis=-1).reshape(*codes.shape[:-1], -1)]
        scales = 2.0 ** (value.scales.view(np.uint8).astype(int) - (128 if self.errs("E8M0's bias is 128") else 127))
        if self.errs("the first block's scale for a whole row"):
            scales = np.broadcast_to(scales[..., :1], scales.shape)
        if self.errs("the scale of the row before"):
            scales = np.roll(scales, 1, axis=-2)
        if self.errs("the scales are transposed"):
            scales = scales.swapaxes(-1, -2).reshape(scales.shape)
        for axis, extent in enumerate(value.format.block, -len(value.format.block)):
            scales = np.repeat(scales, extent, axis)
        return (codes.astype(self.float) * scales[tuple(map(slice, codes.shape))]).astype(self.float)

    # Rounding.

    def to_activation(self, x):
        if (self.is_fused or self.numerics == "exact") and not self.errs("bfloat16 in exact numerics"):
            return x
        return self.to_bfloat16(x)

    def to_bfloat16(self, x):
        x = x.astype(np.float32)
        if self.errs("bfloat16 by truncation"):
            return (x.view(np.uint32) & 0xFFFF0000).view(np.float32).astype(self.float)
        return x.astype(ml_dtypes.bfloat16).astype(self.float)

    def quantize(self, x, name):
        if name is None:
            return x
        format = FORMATS[name]
        block = x.shape[-1] if self.errs("one scale for a whole row") else format.block
        padded = np.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % block)])
        blocks = padded.reshape(*x.shape[:-1], padded.shape[-1] // block, block)
        amax = np.maximum(
            abs(blocks).max(axis=-1, keepdims=True), 0 if self.errs("amax has no floor") else format.floor
        )
        exponent = np.log2(np.maximum(amax.astype(np.float64) / format.largest, 2.0**-126))
        if self.errs("the scale is rounded down"):
            exponent = np.floor(exponent)
        elif self.errs("an exact scale is doubled"):
            exponent = np.floor(exponent) + 1
        elif not self.errs("the scale is no power of two"):
            exponent = np.ceil(exponent)
        scaled = blocks / 2**exponent
        if self.errs("ties round away from zero"):
            scaled *= 1 + 2.0**-20
        codes = np.clip(scaled, -format.largest, format.largest).astype(np.float32).astype(format.codes)
        return (codes.astype(np.float64) * 2**exponent).reshape(padded.shape)[..., : x.shape[-1]].astype(self.float)

    # Sums.

    def matmul(self, a, b):
        """a bᵀ over the last axes."""
        if self.errs("partial sums in bfloat16"):
            total = 0
            for start in range(0, a.shape[-1], 16):
                total = self.to_bfloat16(total + a[..., start : start + 16] @ b[..., start : start + 16].T)
            return total
        if self.float is np.float32:
            return np.ascontiguousarray(a[..., ::-1]) @ np.ascontiguousarray(b[..., ::-1]).T
        return a @ b.T

    def sum(self, x, axis, keepdims=False):
        return (np.flip(x, axis) if self.float is np.float32 else x).sum(axis, keepdims=keepdims)

    def softmax(self, x, axis):
        if self.errs("softmax without its maximum"):
            exp = np.exp(x.astype(np.float32))
        else:
            exp = np.exp(x - x.max(axis, keepdims=True))
        return exp / self.sum(exp, axis, keepdims=True)
