"""DFT and STFT against NumPy."""

import numpy as np
import pytest
from onnx import TensorProto
from onnx_sketch import Sketch, assert_close, assert_matches_onnxruntime, optimized

import upfold
from upfold.ir.dims import Sizes

# One product; factors; a prime's one product; a prime's convolution; factors of factors, one of them prime.
LENGTHS = [1, 12, 600, 401, 1031, 2 * 1031, 1 << 16]


def dft(shape, *inputs, opset=20, **attributes):
    s = Sketch(opset)
    return s.model(s.node("DFT", s.input(*shape), *inputs, **attributes))


def signal(*shape):
    """The array, and its complex numbers."""
    x = np.random.default_rng(0).standard_normal(shape, np.float32)
    return x, x.astype(np.float64) @ np.array([1, 1j])[: shape[-1]]


def parts(z):
    return np.stack([z.real, z.imag], -1)


@pytest.mark.also_on_opencl(every=9)
@pytest.mark.parametrize("length", LENGTHS)
@pytest.mark.parametrize(("count", "inverse"), [(1, 0), (2, 0), (2, 1)])
def test_whole_transforms(length, count, inverse):
    x, z = signal(2, length, count)
    model = upfold.load(dft((None, length, count), inverse=inverse))
    assert_close(model(x), parts(np.fft.ifft(z) if inverse else np.fft.fft(z)))


@pytest.mark.also_on_opencl(every=4)
@pytest.mark.parametrize("length", [2, 13, 600, 1155, 2063])
def test_one_sided_transforms_along_an_inner_axis(length):
    x, z = signal(2, length, 3, 1)
    forward = upfold.load(dft(x.shape, opset=17, onesided=1))
    assert_close(forward(x), parts(np.fft.rfft(z.real, axis=1)))
    x, z = signal(2, length // 2 + 1, 3, 2)
    back = upfold.load(dft(x.shape, length, -3, onesided=1, inverse=1))
    assert_close(back(x), np.fft.irfft(z, length, axis=1)[..., None])


@pytest.mark.parametrize("length", [20, 700])
def test_a_free_axis_is_cropped_or_padded_to_the_length(length):
    model = upfold.load(dft((None, None, 2), length))
    for points in (length - 7, length, length + 5):
        x, z = signal(3, points, 2)
        assert_close(model(x), parts(np.fft.fft(z, length)))


def test_a_free_axis_may_be_the_length():
    model = upfold.load(dft((None, None, None), inverse=1, onesided=1))
    for points in (5, 9):
        x, z = signal(3, points, 2)
        assert_close(model(x), np.fft.irfft(z)[..., None])


@pytest.mark.parametrize("length", [1 << 16, 65537, 100_000])
def test_a_long_transform_is_not_quadratic(length):
    graph = optimized(dft((1, length, 2)))
    assert sum(node.terms(Sizes({})) for node in graph.nodes) < length**2 / 10


def stft(length, hop, count=1, kind=TensorProto.FLOAT, **attributes):
    s = Sketch()
    x = s.input(None, None, count, kind=kind)
    return s.model(s.node("STFT", x, hop, np.hanning(length), **attributes))


@pytest.mark.also_on_opencl(every=3)
@pytest.mark.parametrize(("length", "hop"), [(16, 5), (400, 160), (1024, 256), (512, 600)])
@pytest.mark.parametrize(("count", "onesided"), [(1, 1), (1, 0), (2, 0)])
def test_short_time_transforms(length, hop, count, onesided):
    model = upfold.load(stft(length, hop, count, onesided=onesided))
    for samples in (length, 3000):
        x, z = signal(2, samples, count)
        frames = np.lib.stride_tricks.sliding_window_view(z, length, 1)[:, ::hop] * np.hanning(length)
        assert_close(model(x), parts(np.fft.fft(frames)[..., : length // 2 + 1 if onesided else length]))


@pytest.mark.parametrize(("length", "hop"), [(16, 5), (1024, 256)])
def test_a_spectrogram_streams(length, hop):
    s = Sketch()
    x = s.node("Unsqueeze", s.input(None, None), [2])
    spectrum = s.node("STFT", x, hop, np.hanning(length))
    power = s.node("ReduceSum", s.node("Mul", spectrum, spectrum), [3], keepdims=0)
    model, x = upfold.load(s.model(power)), s.normal(1, 5000)
    stream = model.stream()
    pieces = [stream.push(piece) for piece in np.split(x, [1, 700, 1100, 1101, 4000], -1)]
    assert_close(np.concatenate([*pieces, stream.flush()], 1), model(x))


def test_a_signal_shorter_than_a_frame_is_refused():
    with pytest.raises(upfold.Error, match="too small"):
        upfold.load(stft(1024, 256))(np.zeros((1, 1000, 1), np.float32))


@pytest.mark.parametrize(
    ("bands", "length", "low", "high"), [(80, 400, 0.0, 8000.0), (23, 1024, 20.0, 7600.0)]
)
def test_mel_weights(bands, length, low, high):
    s = Sketch()
    weights = s.node("MelWeightMatrix", bands, length, 16000, low, high)
    model = s.model(s.node("MatMul", s.input(None, length // 2 + 1), weights))
    assert_matches_onnxruntime(model, [(7, length // 2 + 1)])


@pytest.mark.parametrize(("inputs", "role"), [((0, "", 8), "frame_step"), ((4, "", 0), "frame_length")])
def test_a_count_of_zero_is_refused_and_not_handed_over(inputs, role):
    s = Sketch()
    with pytest.raises(upfold.Error, match=f"{role} must be at least 1"):
        upfold.load(s.model(s.node("STFT", s.input(1, 32, 1), *inputs)), fallback=True)
