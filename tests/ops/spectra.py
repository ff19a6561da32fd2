"""Complex numbers and Fourier transforms."""

import torch
from torch import fft

from rushlight.testing import Case, Dim, randn, suite, values

BATCH = Dim("batch", max=5)


class Rotary(torch.nn.Module):
    """As the reference Llama does it, with a complex table."""

    def __init__(self):
        super().__init__()
        self.register_buffer("turns", torch.polar(torch.ones(3), torch.arange(3.0)))

    def forward(self, x, z):
        pairs = torch.view_as_complex(x.reshape(-1, 3, 2))
        mixed = torch.polar(x[:, :3], x[:, 3:]) / torch.complex(x[:, 3:], x[:, :3])
        return torch.view_as_real(pairs * self.turns), mixed + z.conj(), z.abs() * z.angle(), z.conj().imag


def arithmetic(z, x):
    results = [
        z * 1j + 2,
        x - z,
        (2 - 3j) / z,
        z.exp(),
        z.log(),
        z.sqrt(),
        z**2,
        z**1.5,
        2**z,
        -z / x,
        z @ z.mH,
    ]
    results += [
        torch.where(x > 0, z, x),
        z.flip(0).roll(1, 1),
        z.cumsum(1),
        x.to(z.dtype),
        torch.ones_like(z),
    ]
    padded = torch.zeros(4, 3, dtype=z.dtype)
    padded[1:] = z
    return (
        torch.stack(results),
        padded,
        z.mean(0),
        z[[2, 0]].sum(),
        z == z.T,
        torch.nn.functional.pad(z, (1, 0)),
    )


def transforms(x):
    spectrum = fft.rfft(x, norm="ortho")
    added = torch.ops.aten.unfold_backward(x.view(4, 3, 5), [11, 3], 0, 5, 2)
    return added, fft.ifft(spectrum[:, :4]), fft.irfft(spectrum * (fft.rfftfreq(30) + fft.fftfreq(16)))


def planes(x):
    return (
        fft.rfft2(x),
        fft.irfft2(fft.fft2(x, norm="forward"), s=(7, 9)),
        fft.fftshift(fft.ifftn(x, dim=(0, 2))),
    )


def round_trip(x):
    window = torch.hann_window(400, dtype=x.dtype)
    spectrum = torch.stft(x, 400, 160, window=window, return_complex=True)
    return spectrum.abs() ** 2, torch.istft(spectrum, 400, 160, window=window)


@suite()
def spectra():
    yield Case("rotary", Rotary(), [randn(BATCH, 6), randn(BATCH, 3, dtype="complex64")], via="compile")
    yield Case("transforms", transforms, [randn(2, 30)], via="compile")
    spoiled = values([[1.0, torch.inf, 2.0, 3.0], [1.0, 2.0, torch.nan, 3.0]])
    yield Case("not_finite", lambda x: torch.view_as_real(fft.fft(x)), [spoiled], via="compile")
    heavy = {"via": "compile", "heavy": True}
    yield Case("arithmetic", arithmetic, [randn(3, 3, dtype="complex64"), randn(3, 3)], **heavy)
    yield Case("planes", planes, [randn(11, 7, 26)], **heavy)
    yield Case("prime", lambda x: fft.fft(x, norm="ortho"), [randn(2, 50_021)], **heavy)
    yield Case(
        "any_length", lambda z: fft.ifft(z), [randn(2, Dim("n", min=2, max=32), dtype="complex64")], **heavy
    )
    yield Case("stft", round_trip, [randn(2, 1600, std=0.2)], **heavy)
