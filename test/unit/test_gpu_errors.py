"""A GPU that is out of memory, and a kernel's assertion. The messages have torch's formats."""

import pytest

from trainlaunch.diagnose import kernel_asserts
from trainlaunch.diagnose.failure import ExitEvidence, explain
from trainlaunch.diagnose.tracebacks import Crash, Frame, Holder, Holdings

GIB = 2**30
FRAMES = (Frame("/code/train.py", 61, "train"),)
OWN = "Including non-PyTorch memory, this process has {own} GiB memory in use. "


def cause_of(message, holdings=None, kind="OutOfMemoryError", stderr=""):
    crash = Crash(kind, message, FRAMES, "", "torch", holdings=holdings)
    return explain(ExitEvidence("algo-2", 3, "/code", 1, crash, stderr=stderr, step=412))


def out_of_memory(allocated, unused=0.5, processes=OWN, asked=2):
    return (
        f"CUDA out of memory. Tried to allocate {asked:.2f} GiB. GPU 3 has a total capacity of "
        f"79.00 GiB of which 1.00 GiB is free. {processes.format(own=allocated + unused + 1)}"
        f"Of the allocated memory {allocated:.2f} GiB is allocated by PyTorch, and {unused:.2f} "
        "GiB is reserved by PyTorch but unallocated. If reserved but unallocated memory is large"
    )


def holding(model, size=0, count=1):
    holder = Holder("all_outputs", "/code/train.py", "train", size * GIB, count)
    return Holdings(model * GIB, size * GIB, (holder,))


def test_the_account_of_a_leak():
    cause = cause_of(out_of_memory(76), holding(24, 41, 412))
    assert cause.headline == (
        "Rank 3 ran out of GPU memory at step 412, asking for 2 GiB at train.py:61."
    )
    assert cause.advice.startswith(
        "Of 79 GiB: 41 GiB in `all_outputs` (train.py, in train; 412 tensors), 24 GiB of weights, "
        "gradients and optimizer state, 11 GiB in tensors that no variable reaches, 1.5 GiB "
        "outside torch's allocator, 1 GiB free.\n`all_outputs` holds many tensors"
    )


@pytest.mark.parametrize(
    ("message", "holdings", "advice"),
    [
        (out_of_memory(76), holding(70), "The model is too large."),
        (out_of_memory(76), holding(10), "One batch needs too much."),
        (out_of_memory(76), holding(10, 60), "One batch needs too much."),
        (out_of_memory(20, asked=70), holding(18), "One batch needs too much."),
        (out_of_memory(30, unused=47), holding(20), "The memory is fragmented."),
        (
            out_of_memory(20, processes=OWN + "Process 7 has 56.00 GiB memory in use. "),
            holding(10),
            "Another process uses this GPU.",
        ),
        # In a container, the rank's own process is listed like any other.
        (
            out_of_memory(76, processes="Process 9 has {own} GiB memory in use. "),
            holding(70),
            "The model is too large.",
        ),
        (
            out_of_memory(
                20,
                processes="Process 7 has 56.00 GiB memory in use. Process 9 has {own} GiB memory "
                "in use. ",
            ),
            None,
            "Another process uses this GPU.",
        ),
    ],
)
def test_the_advice_follows_the_largest_part(message, holdings, advice):
    assert cause_of(message, holdings).advice.splitlines()[-1].startswith(advice)


def test_without_the_probe_no_part_is_guessed():
    advice = cause_of(out_of_memory(76)).advice
    assert advice.startswith("Of 79 GiB: 76 GiB in tensors,")
    assert "Lower the batch size, or shard the model." in advice


@pytest.mark.parametrize(
    ("kernel", "condition", "meaning"),
    [
        ("nll_loss2d_forward_kernel", "t >= 0 && t < n_classes", "A class label is out of range"),
        ("indexSelectSmallIndex", "srcIndex < srcSelectDimSize", "An index is beyond the embed"),
        (
            "vectorized_gather_kernel",
            'ind >=0 && ind < ind_dim_size && "vectorized gather kernel index out of bounds"',
            "An index is beyond the embedding",
        ),
        (
            "operator()",
            'idx_dim >= 0 && idx_dim < index_size && "index out of bounds"',
            "An index of gather",
        ),
        ("my_kernel", "n > 0", "The kernel my_kernel had asserted `n > 0`."),
    ],
)
@pytest.mark.parametrize(
    "error", ["device-side assert triggered", "CUBLAS_STATUS_EXECUTION_FAILED when calling"]
)
def test_a_kernels_assertion_is_put_into_words(kernel, condition, meaning, error):
    line = (
        f"/a/b.cu:95: {kernel}: block: [0,0,0], thread: [8,0,0] Assertion `{condition}` failed.\n"
    )
    advice = cause_of(f"CUDA error: {error}", kind="RuntimeError", stderr=line * 32).advice
    assert advice.startswith(meaning)
    assert "at a later line" in advice


def test_each_assertion_has_a_source():
    assert all(row.source.startswith("aten/") for row in kernel_asserts.ROWS)
