"""Puts the assertion of a CUDA kernel into plain words.

The kernel prints it to stderr once for each thread. torch's exception comes later, from whichever
call next meets the broken context, and does not say what was asserted.
"""

import re
from dataclasses import dataclass

# A kernel that is a lambda has no name of its own, and is called "operator()".
_PRINTED = re.compile(r"(?:(\w+): )?block: \[[\d,]+\], thread: \[[\d,]+\] Assertion `(.+)` failed")
_LATE = (
    "CUDA reports such an error at a later line than the one at fault. To find that one, set "
    "CUDA_LAUNCH_BLOCKING=1, or run the step on the CPU."
)
_INDEX = "An index is out of range for the tensor that it is used on."
_EMBEDDING = (
    "An index is beyond the embedding, or beyond another tensor that rows are selected from. Check "
    "token ids against the vocabulary's size, and the sequence length against the positions."
)


@dataclass(frozen=True)
class KernelAssert:
    pattern: str
    # This is the file in pytorch that has the assertion.
    source: str
    meaning: str


# The first row that matches counts.
ROWS = (
    KernelAssert(
        r"(t|cur_target) >= 0 && (t|cur_target) < n_classes",
        "aten/src/ATen/native/cuda/Loss.cu and NLLLoss2d.cu",
        "A class label is out of range. Labels must be from 0 to the number of classes less one, "
        "or the loss's ignore_index.",
    ),
    KernelAssert(
        r"srcIndex < srcSelectDimSize", "aten/src/ATen/native/cuda/Indexing.cu", _EMBEDDING
    ),
    KernelAssert(
        r"vectorized gather kernel index out of bounds",
        "aten/src/ATen/native/cuda/IndexKernelUtils.cu",
        _EMBEDDING,
    ),
    KernelAssert(
        r"input_val >= zero && input_val <= one",
        "aten/src/ATen/native/cuda/Loss.cu",
        "An input of binary cross-entropy is NaN, or not between 0 and 1. For logits, use "
        "BCEWithLogitsLoss.",
    ),
    KernelAssert(
        r"target_val >= zero && target_val <= one",
        "aten/src/ATen/native/cuda/Loss.cu",
        "A target of binary cross-entropy is not between 0 and 1.",
    ),
    KernelAssert(
        r"probability tensor contains either",
        "aten/src/ATen/native/Distributions.cpp, through cuda/TensorCompare.cu",
        "The probabilities to sample from are NaN, infinite or negative.",
    ),
    KernelAssert(
        r"idx_dim >= 0 && idx_dim < index_size",
        "aten/src/ATen/native/cuda/ScatterGatherKernel.cu",
        "An index of gather, scatter or one_hot is out of range.",
    ),
    KernelAssert(
        r"index out of bounds",
        "aten/src/ATen/native/cuda/IndexKernel.cu; torch/_inductor/codegen/common.py",
        _INDEX,
    ),
)


def explain_assert(stderr: str) -> str:
    """Explain the first assertion in a rank's stderr, or give "" if there is none."""
    if not (printed := _PRINTED.search(stderr)):
        return ""
    kernel, condition = printed.groups()
    meaning = next((row.meaning for row in ROWS if re.search(row.pattern, condition)), "")
    asserted = f"The kernel {kernel}" if kernel else "A kernel"
    return f"{meaning} {asserted} had asserted `{condition}`. {_LATE}".lstrip()
