"""The one table of what native libraries say when they fail, and what it means.

A transport is a library that connects ranks, such as Gloo or NCCL. `native.py` applies the table
only to a transport's exceptions, and to text that begins like one of OPENINGS or LOG_HEADS.
"""

from dataclasses import dataclass
from enum import Enum, auto


class Complaint(Enum):
    """An error that points at another rank, which makes this rank's failure secondary."""

    MISMATCH = auto()
    TIMEOUT = auto()
    LOST_PEER = auto()


class OwnFault(Enum):
    """An error that arose in this rank or its device."""

    # The device is broken, so a restart on the same hosts cannot help.
    BROKEN = auto()
    # These two are treated alike: neither prevents a restart.
    WORTH_A_RESTART = auto()
    SCRIPTS_OWN = auto()


@dataclass(frozen=True)
class ErrorRow:
    kind: Complaint | OwnFault
    # A TRANSPORT row is in everyday words, so it applies only to a transport's messages.
    library: str
    pattern: str
    # This says where the wording of the error was found.
    source: str
    advice: str = ""
    # True if no rank survives this error. It then counts even if it was only logged.
    fatal: bool = False
    # True if the error gives no reason. A line that the library logged just before may give one.
    vague: bool = False
    # True for a timeout that the library blames on the rank's own device.
    on_device: bool = False


TRANSPORT, CUDA, XID, NCCL, EFA, NEURON = "transport", "CUDA", "Xid", "NCCL", "EFA", "Neuron"

# An error's message begins with one of these. The keys only say whose pattern each is.
TRANSPORT_OPENINGS = {
    "Gloo": r"\[(enforce fail at )?[^\] ]*gloo/[^\]]+\] |Gloo connectFullMesh failed",
    "torch's C++ log": r"\[[^\]]*(ProcessGroup(NCCL|Gloo)|TCPStore|socket)\.cpp[^\]]*\] ",
    "NCCL": r"NCCL (error in|communicator was aborted)"
    r"|NCCL [Ee]rror( \d+)?: (unhandled|internal error|invalid (usage|argument)|remote process)",
    "an uncaught C++ exception": r"terminate called after throwing .* '(gloo::|c10::Dist)",
    "a watchdog": r"\[[^\]]*Rank \d+\] (Watchdog caught|(Process group|NCCL) watchdog thread)"
    r"|\s*what\(\): +\[[^\]]*Rank \d+\] ",
    "torch's exceptions, printed": r"(torch\.distributed\.)?Dist(Backend|Network|Store)?Error: ",
    "Open MPI": r"\[[\w.:-]+\](\S{0,200} )?\S{0,200}(btl_tcp|PMIX|pmix)|MPI_ERR_",
    "XLA's coordinator": r"while calling /tensorflow\.CoordinationService/"
    r"|[EF]\d{4} .*(coordination_service\w*\.cc|client\.h):\d+\] |:UNKNOWN:Error received from",
}
_DMESG = r"(\[[^\]]*\] |.{0,60} kernel: (\[[^\]]*\] )?)?NVRM: (?=Xid)"
_FLASH_ATTENTION = r"CUDA error \(\S+:\d+\): "
_TRANSFORMER_ENGINE = r"\S{1,300}:\d+ in function \w+: CUDA Error: "
DEVICE_OPENINGS = {
    "torch on CUDA": r"CUDA (driver )?error: |CUDA out of memory\. |cuDNN error: CUDNN_"
    r"|cuda runtime error \(\d+\) : |Unexpected error from cudaGetDeviceCount\(\)",
    "Triton": r"Triton Error \[CUDA\]: ",
    "FlashAttention": _FLASH_ATTENTION,
    "Transformer Engine": _TRANSFORMER_ENGINE,
    "Neuron": r"Failed to (execute the model|schedule neff execution\.) status=\d"
    r"|nrt_[a-z_]+(\(\))?:? (status=\d|failed)|NRT_(TIMEOUT|EXEC_|HW_ERROR|NETWORK_)",
    "XLA": r"Bad StatusOr access: [A-Z_]+: ",
    "the kernel": _DMESG,
}
OPENINGS = TRANSPORT_OPENINGS | DEVICE_OPENINGS

# A line of a library's log begins with one of these.
_NEURON_TIME = r"(\S+ \S+::ERROR: )?\d{4}-\w{3}-\d\d [\d:.]+ +\d+:\d+ +"
LOG_HEADS = {
    "NCCL": r"((\[[^\]]*\] )?\S+:\d+:\d+ \[(?P<gpu>\d+)\] .{0,200}?)?NCCL WARN ",
    "Neuron's collectives": rf"({_NEURON_TIME}\[\d+\] .{{0,200}}?)?CCOM WARN ",
    "Neuron's runtime": rf"({_NEURON_TIME})?ERROR +(NRT|TDRV|NMGR|ENC):\w+ +"
    r"|(?=\(FATAL-RT-UNDEFINED-STATE\) |\[MLA \d+\]\[NC \d+\] )",
    "libfabric": r"libfabric:\d+:\S+<warn> ",
    "the kernel": _DMESG,
    "torch's C++ log": r"\[[WEF][^\]]*\.(cpp|h):\d+\] ",
}

# torch, NCCL, XLA and libraries of kernels put one of these before a CUDA error string.
_CUDA = (
    r"(CUDA (driver )?(error|warning): |cuda runtime error \(\d+\) : |Cuda failure (\d+ )?'"
    r"|Triton Error \[CUDA\]: |already set an error\? Error \d+: |CUDA_ERROR_[A-Z_]+: "
    rf"|{_FLASH_ATTENTION}|in function \w+: CUDA Error: )"
)
_XID = r"Xid \(PCI:[\w:.]+\): "
_NRT_CODE = r"(status=|with status |completed with err: )"

_CUDA_ERRORS = "the CUDA driver's error strings"
_XID_CATALOGUE = "NVIDIA's Xid catalogue, r590, as aws-samples/awsome-distributed-training has it"
_NRT_GUIDE = "aws-neuron-sdk, neuron-runtime/nrt-troubleshoot.rst"
_NRT_STATUS = "aws-neuron-sdk, nrt_status.h"
_WATCHDOG = "pytorch, ProcessGroupNCCL.cpp"
_NCCL_ERRORS = "pytorch, NCCLUtils.cpp; NCCL, init.cc"

_LOWER_THE_BATCH = "is out of memory. Lower the batch size, or shard the model."
_FIND_THE_KERNEL = (
    "A kernel went wrong, as with an index out of range. CUDA reports that late: set "
    "CUDA_LAUNCH_BLOCKING=1 to find the line."
)

# The first row that matches counts.
ROWS = (
    ErrorRow(
        OwnFault.BROKEN,
        CUDA,
        rf"{_CUDA}uncorrectable ECC error encountered",
        f"{_CUDA_ERRORS}, 214; pytorch issues 113128 and 126544",
        fatal=True,
    ),
    ErrorRow(
        OwnFault.BROKEN,
        CUDA,
        rf"{_CUDA}uncorrectable NVLink error detected",
        f"{_CUDA_ERRORS}, 220; pytorch issue 58155",
        "The fault may lie in the link, or in the GPU at its other end.",
        fatal=True,
    ),
    # This row is not `fatal`, as a script that prints the kernel's log may show an old Xid.
    ErrorRow(
        OwnFault.BROKEN,
        XID,
        rf"{_XID}(48|54|64|74|79|95|109|110|119|120|136|140|143|151|155|156|158),"
        rf"|{_XID}154, .* to \w+ \((GPU Reset Required|Node Reboot Required|Drain and Reset)\)",
        f"{_XID_CATALOGUE}: those that need a reset, a reboot or a repair",
    ),
    ErrorRow(
        OwnFault.BROKEN,
        NEURON,
        r"Uncorrectable (HBM )?memory error is detected|encountered uncorrectable memory error on"
        r"|DMA [TR]X engine \d+ is in an abort state",
        f"{_NRT_GUIDE}, Hardware Errors; the release notes of runtime 2.20.11",
        fatal=True,
    ),
    ErrorRow(
        OwnFault.BROKEN,
        NEURON,
        r"NRT_EXEC_HW_ERR_((REPAIRABLE_)?HBM_UE|NC_UE|DMA_ABORT)|NRT_HW_ERROR"
        rf"|{_NRT_CODE}120[1235]\b",
        _NRT_STATUS,
        fatal=True,
    ),
    ErrorRow(
        OwnFault.SCRIPTS_OWN,
        CUDA,
        rf"CUDA out of memory\. |{_CUDA}(out of memory|CUBLAS_STATUS_ALLOC_FAILED)"
        r"|Failed to CUDA calloc",
        f"{_CUDA_ERRORS}, 2; pytorch's caching allocator; NCCL, alloc.h",
        f"The GPU {_LOWER_THE_BATCH}",
    ),
    ErrorRow(
        OwnFault.SCRIPTS_OWN,
        CUDA,
        rf"{_CUDA}(device-side assert triggered|an illegal (memory access|instruction) was"
        r"|misaligned address|hardware stack error|invalid program counter)",
        f"{_CUDA_ERRORS}, 700 to 718",
        _FIND_THE_KERNEL,
        fatal=True,
    ),
    ErrorRow(
        OwnFault.SCRIPTS_OWN,
        CUDA,
        rf"{_CUDA}(invalid device ordinal|no kernel image is available|too many resources)",
        f"{_CUDA_ERRORS}, 101, 209 and 701",
    ),
    ErrorRow(OwnFault.SCRIPTS_OWN, XID, rf"{_XID}(13|31|43),", _XID_CATALOGUE, _FIND_THE_KERNEL),
    ErrorRow(
        OwnFault.SCRIPTS_OWN,
        NCCL,
        r"invalid (usage|argument)( \(run with|, NCCL version)|Duplicate GPU detected",
        _NCCL_ERRORS,
    ),
    ErrorRow(
        OwnFault.SCRIPTS_OWN,
        NEURON,
        rf"Failed to allocate [\d.]+\w?B \(alignment|NRT_RESOURCE|{_NRT_CODE}4\b",
        f"{_NRT_STATUS}; the runtime's guide to device memory",
        f"The Neuron device {_LOWER_THE_BATCH}",
    ),
    ErrorRow(
        OwnFault.SCRIPTS_OWN,
        NEURON,
        r"due to out-of-bound access|potentially caused by DGE notifications"
        rf"|NRT_EXEC_(OOB|BAD_INPUT|SW_NQ_OVERFLOW)|{_NRT_CODE}(100[26]|1204)\b",
        f"{_NRT_GUIDE}; {_NRT_STATUS}",
        fatal=True,
    ),
    ErrorRow(
        OwnFault.SCRIPTS_OWN,
        NEURON,
        rf"RunNeuronCCImpl|NRT_EXEC_COMPLETED_WITH_NUM_ERR|{_NRT_CODE}1003\b",
        f"{_NRT_STATUS}; the compiler's errors in aws-neuron-sdk's guide to training",
    ),
    # A rank gets this when a peer dies in a collective over NVLink. The GPU is sound afterwards.
    ErrorRow(
        Complaint.LOST_PEER,
        CUDA,
        rf"{_CUDA}Invalid access of peer GPU memory over nvlink",
        f"{_CUDA_ERRORS}, 226; {_XID_CATALOGUE}, 94",
        "A rank on this host may have died first. If this recurs with none, suspect the hardware.",
    ),
    ErrorRow(OwnFault.WORTH_A_RESTART, XID, rf"{_XID}94,", _XID_CATALOGUE),
    # This row takes all other CUDA errors, so that their words cannot match a transport's row.
    ErrorRow(
        OwnFault.WORTH_A_RESTART,
        CUDA,
        r"(CUDA (driver )?|cuDNN )error: |Triton Error \[CUDA\]: ",
        f"{_CUDA_ERRORS}: 46, 702, 719, 999 and others, which a sound GPU can give too",
        vague=True,
    ),
    ErrorRow(
        OwnFault.WORTH_A_RESTART,
        NCCL,
        r"watchdog got stuck for \d+ seconds|due to ProcessGroupNCCL watchdog hang",
        _WATCHDOG,
        "A call into CUDA or NCCL never returned on this rank.",
        fatal=True,
    ),
    # AWS calls this a hang on compute. Older runtimes report a missing peer in similar words.
    ErrorRow(
        Complaint.TIMEOUT,
        NEURON,
        r"\(FATAL-RT-UNDEFINED-STATE\) (\[ND \d+\]\[NC \d+\] )?(execution|inference) timeout",
        f"{_NRT_GUIDE}, Hang on Compute",
        "The device never finished its work. If this recurs, AWS advises replacing the instance.",
        fatal=True,
        on_device=True,
    ),
    ErrorRow(
        Complaint.TIMEOUT,
        NEURON,
        rf"missing collectives status on|NRT_EXEC_HW_ERR_COLLECTIVES|{_NRT_CODE}1200\b",
        f"{_NRT_GUIDE}, Hang on Collectives",
        fatal=True,
    ),
    ErrorRow(
        Complaint.TIMEOUT,
        NEURON,
        rf"NRT_TIMEOUT|{_NRT_CODE}5\b",
        _NRT_STATUS,
        fatal=True,
        vague=True,
    ),
    ErrorRow(
        Complaint.LOST_PEER,
        NEURON,
        rf"NRT_NETWORK_PROXY_FAILURE|{_NRT_CODE}1206\b",
        _NRT_STATUS,
        fatal=True,
    ),
    ErrorRow(
        Complaint.TIMEOUT,
        NCCL,
        r"Watchdog caught collective operation timeout|debug info, due to collective timeout",
        f"{_WATCHDOG}; Megatron-LM issue 935",
    ),
    ErrorRow(
        Complaint.LOST_PEER,
        EFA,
        r"NET/OFI (Request|Remote write) .{0,60}?completed with error",
        "aws-ofi-nccl, its completion handlers; NCCL issue 1928",
        "If no rank failed first, check the security group or firewall between the hosts.",
        fatal=True,
    ),
    ErrorRow(
        Complaint.LOST_PEER,
        EFA,
        r"Unresponsive receiver|message: Invalid address My EFA addr",
        "libfabric, prov/efa/src/efa_errno.h; aws-ofi-nccl issue 346",
    ),
    ErrorRow(Complaint.LOST_PEER, NCCL, r"NET/IB ?: Got completion from peer", "NCCL, net_ib"),
    ErrorRow(
        Complaint.MISMATCH,
        TRANSPORT,
        r"gloo::EnforceNotMet|op\.preamble\.length <= op\.nbytes",
        "Gloo, transport/tcp/pair.cc",
    ),
    ErrorRow(
        Complaint.TIMEOUT,
        TRANSPORT,
        r"(?i)timed out|(operation|socket|wait|application) timeout|pass monitoredBarrier",
        "Gloo, transport/tcp; pytorch, TCPStore.cpp and ProcessGroupGloo.cpp",
    ),
    ErrorRow(
        Complaint.LOST_PEER,
        TRANSPORT,
        r"(?i)connection (was likely )?(closed|reset|refused)|broken pipe|remote process exit|"
        r"socket (unexpectedly )?closed|Read error|failed to recv|communicator was aborted|"
        r"ncclRemoteError|connectFullMesh failed|no route to host|received errors while waiting",
        f"Gloo, transport/tcp; {_NCCL_ERRORS}; Open MPI's btl_tcp; XLA's coordination service",
    ),
    # A healthy job logs this whenever a peer compiles, and goes on waiting.
    ErrorRow(
        Complaint.TIMEOUT,
        NEURON,
        r"Timeout waiting for (RX|incoming connection) \(waited",
        f"{_NRT_GUIDE}, Communication timeout",
    ),
    ErrorRow(
        OwnFault.WORTH_A_RESTART,
        NEURON,
        r"NeuronCore\(s\) not available|NRT_EXEC_(NC_BUSY|UNIT_UNRECOVERABLE)",
        f"{_NRT_GUIDE}; {_NRT_STATUS}",
    ),
    ErrorRow(
        OwnFault.WORTH_A_RESTART,
        NCCL,
        r"unhandled (cuda|system) error|internal error( - please report|, NCCL version)",
        _NCCL_ERRORS,
        vague=True,
    ),
    ErrorRow(
        OwnFault.WORTH_A_RESTART,
        NEURON,
        r"(execute the model|neff execution\.) status=\d|nrt_[a-z_]+(\(\))?:? (status=\d|failed)"
        r"|Bad StatusOr access: (INTERNAL|UNKNOWN|DEADLINE_EXCEEDED)",
        f"{_NRT_STATUS}; aws-neuron-sdk issue 1028",
        vague=True,
    ),
)
