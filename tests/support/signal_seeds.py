"""Seeds for the fuzzer: recurrent layers, Fourier transforms and filtered resizes."""

import numpy as np


def _recurrent(s, x):
    x = s.node("Transpose", s.node("ReduceMean", x, [3], keepdims=0), perm=[2, 0, 1])
    state = s.node("Slice", x, [0], [1], [0])

    def weights(gates, directions=1):
        return [s.normal(directions, gates * 4, 4) / 2 for _ in range(2)] + [s.normal(directions, gates * 8)]

    return [
        s.node("LSTM", x, *weights(4), "", state, state, s.normal(1, 12), hidden_size=4, clip=2.0),
        s.node("GRU", x, *weights(3, 2), hidden_size=4, direction="bidirectional", linear_before_reset=1),
        s.node(
            "RNN", x, *weights(1), np.int32([3]), hidden_size=4, direction="reverse", activations=["Relu"]
        ),
    ]


def _fourier(s, x):
    signal = s.node("Reshape", x, [0, -1, 1])
    spectrum = s.node("DFT", signal, 16, onesided=1)
    mel = s.node("MelWeightMatrix", 3, 16, 8000, np.float32(0), np.float32(4000))
    return [s.node("DFT", spectrum, inverse=1), s.node("STFT", signal, 4, np.hanning(8), 8), mel]


def _filters(s, x):
    crop = {"coordinate_transformation_mode": "tf_crop_and_resize", "extrapolation_value": 2.0}
    return [
        s.node("Resize", x, "", np.float32([1, 1, 0.5, 1.5]), mode="cubic", antialias=1, exclude_outside=1),
        s.node("Resize", x, [0.1, -0.3, 0.8, 0.9], "", [3, 7], axes=[2, 3], mode="linear", **crop),
    ]


SIGNAL_SEEDS = [_recurrent, _fourier, _filters]
