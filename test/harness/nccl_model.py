"""A model of torch's ProcessGroupNCCL and its flight recorder, which stands in for GPUs.

Each rank has a CPU that issues a program, a GPU that follows, and a watchdog. A seed decides which
goes next. Every rank's dumps are read by a copy of the real `probe/recorder.py`.
"""

import json
import pickle
from collections import Counter, defaultdict, deque
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import ModuleType, SimpleNamespace

from trainlaunch.diagnose.evidence import RankState, Snapshot, rank_state
from trainlaunch.probe import recorder
from trainlaunch.serial import load

_RECORDER = compile(Path(recorder.__file__).read_text(), recorder.__file__, "exec")
_TORCH = "/lib/python3.11/site-packages/torch"
_C10D = f"{_TORCH}/distributed/distributed_c10d.py"


@dataclass(frozen=True)
class Op:
    """One line of a script."""

    # A collective, "uneven_gather", "p2p" or "batch". Or "wait", "item", "load" and "sleep".
    name: str
    line: int
    group: str = "0"
    size: int = 4
    # As ("send", 3), by global rank.
    transfers: tuple = ()
    # The GPU's later work does not wait for it, until the next "wait".
    is_async: bool = False
    # "capture" or "replay", in a CUDA graph.
    graph: str = ""
    # For the "item" that a blocking wait adds to a call: the function that it stands in.
    inside: str = ""


@dataclass(eq=False)
class Work:
    op: Op
    # The number that the watchdog writes to the status.
    number: int
    after: list
    # Where it meets each of its peers' works.
    meetings: list
    entry: dict = field(default_factory=dict)
    started: bool = False
    done: bool = False


def _function(op):
    """Of torch.distributed. A `work.wait()` is native, and so shows none."""
    if op.name == "p2p":
        return op.transfers[0][0]
    return {"batch": "batch_isend_irecv", "wait": ""}.get(op.name, op.name)


class Job:
    """`groups` has the ranks of each by name. `cut` names those whose traffic gets nowhere."""

    def __init__(self, random, groups, programs, version, env=None, depth=12, cut=()):
        self.random, self.groups, self.version, self.depth = random, groups, version, depth
        self.release = tuple(map(int, version.split(".")[:2]))
        self.env = {recorder.SIZE_VARIABLES[0]: "2000"} if env is None else env
        self.blocks = self.env.get("TORCH_NCCL_BLOCKING_WAIT") == "1"
        self.cut = set(cut)
        # Who has come to each set-up, and the works at each meeting.
        self.setups, self.meetings = defaultdict(set), defaultdict(dict)
        self.ranks = [Rank(self, number, program) for number, program in enumerate(programs)]

    def run(self, turns=float("inf")):
        """Say whether anything could still happen."""
        actors = [act for rank in self.ranks for act in (rank.cpu, rank.cpu, rank.gpu, rank.watch)]
        while turns > 0:
            turns -= 1
            some = self.random.sample(actors, len(actors) // 2)
            if not sum(act() for act in some) and not any(act() for act in actors):
                return False
        return True

    def pulse(self):
        return [rank.recorder.progress() for rank in self.ranks]

    def states(self, with_lines=False):
        return [rank.state(with_lines) for rank in self.ranks]


class Rank:
    def __init__(self, job, number, program):
        self.job, self.number, self.program = job, number, deque(program)
        self.groups = {name: ranks for name, ranks in job.groups.items() if number in ranks}
        # "running", "holds the GIL" or "exited", once it has come to a "sleep".
        self.asleep_as = "running"
        self.unfinished, self.watched, self.retired = [], [], 0
        self.is_gpu_dead = False
        self.entry_dumps = 0
        self._collectives, self._sends = Counter(), Counter()
        self._met, self._last_on = Counter(), {}
        # The works that the GPU's main stream waits for, and those that it will after a "wait".
        self._gate, self._async = [], []
        # The work that the CPU has recorded and not yet launched, and where it is blocked.
        self._launching, self._blocked_in = None, None
        self._status, self._recorded = {}, 0
        sizes = [job.env[name] for name in recorder.SIZE_VARIABLES if name in job.env]
        is_on_by_default = job.release >= (2, 10) and not job.version.startswith("2.10.0a")
        self._ring = deque(maxlen=int(sizes[0]) if sizes else 2000 * is_on_by_default)
        self._graph = SimpleNamespace(default_capture_stream=None)
        self.recorder = self._load_recorder()

    def cpu(self):
        if not self.program or self.program[0].name == "sleep":
            return False
        op = self.program[0]
        self._gate = [work for work in self._gate if not work.done]
        if op.name == "wait":
            self._gate += self._async
            self._async = []
        elif op.name == "item":
            if self._gate:
                return False
        elif op.name != "load":
            came = sum(map(len, self.job.setups.values()))
            if not self._issue(op):
                return came < sum(map(len, self.job.setups.values()))
        self.program.popleft()
        if self.job.blocks and op.name not in ("item", "load") and not op.is_async:
            self.program.appendleft(Op("item", op.line, inside=_function(op)))
        return True

    def gpu(self):
        for work in self.job.random.sample(self.unfinished, len(self.unfinished)):
            if not work.started and all(earlier.done for earlier in work.after):
                work.started = True
                return True
            if work.started and self._can_finish(work):
                work.done = True
                self.unfinished.remove(work)
                return True
        return False

    def watch(self):
        done = [work for work in self.watched if work.done]
        for work in done:
            self.watched.remove(work)
            self._status_of(work.op.group)["last_completed_collective"] = work.number
            work.entry["retired"] = True
            self.retired += 1
        return bool(done)

    def state(self, with_lines):
        base = RankState(self.number, f"algo-{self.number // 2 + 1}")
        op = self.program[0] if self.program else None
        if not op or (op.name == "sleep" and self.asleep_as == "exited"):
            return rank_state(replace(base, state="exited"), Snapshot(), None, "/code", str)
        frames = [{"file": "/code/train.py", "line": op.line, "function": "train"}]
        if function := self._blocked_in or op.inside:
            frames.append({"file": _C10D, "line": 1, "function": function})
        answer = {"stack": frames}
        if op.name == "sleep" and self.asleep_as == "holds the GIL":
            base = replace(base, state=self.asleep_as)
        else:
            answer |= json.loads(json.dumps(self.recorder.history(with_lines)))
            answer["source"] = "log(loss.item())" if op.name == "item" else "work(x)"
        return rank_state(base, load(Snapshot, answer), None, "/code", str)

    def _issue(self, op):
        """Say whether the call has returned."""
        if not self._launching:
            # CUDA's queue of kernels is full. A graph is launched as one.
            if len(self.unfinished) >= self.job.depth and not op.graph:
                return False
            members = self.groups[op.group]
            if op.name == "p2p":  # A send by itself has a communicator for its two ranks.
                members = sorted((self.number, op.transfers[0][1]))
            communicator = op.group, op.name == "p2p", tuple(members)
            if not self._connect(op, communicator, members):
                return False
            self._launching = self._new_work(op, communicator), communicator
        work, communicator = self._launching
        pairs = [sorted((self.number, peer)) for _, peer in op.transfers * (op.name == "batch")]
        # A batch connects to new peers as it closes, after it has been recorded.
        if sum(not self._connect(op, (op.group, *pair), pair) for pair in pairs):
            return False
        self._launching = self._blocked_in = None
        if op.graph != "capture":
            self._launch(work, communicator)
        return True

    def _connect(self, op, name, members):
        came = self.job.setups[name]
        came.add(self.number)
        if len(came) == len(members) and "set-up" not in self.job.cut:
            return True
        self._blocked_in = _function(op)
        return False

    def _new_work(self, op, communicator):
        group = op.group
        if op.graph == "replay":
            return Work(op, 0, [], [])
        if op.graph:
            self._graph.default_capture_stream = object()
        counts = self._sends if op.name in ("p2p", "batch") else self._collectives
        counts[group] += 1
        work = Work(op, counts[group], [], [])
        own = self.groups[group].index
        titles = [
            f"{kind} {own(self.number)}{'->' if kind == 'send' else '<-'}{own(peer)}"
            for kind, peer in op.transfers
        ]
        if op.name == "uneven_gather":
            titles = ["_broadcast_oop"] * len(self.groups[group])
        for index, title in enumerate(titles or [op.name]):
            if op.name == "p2p":
                work.entry = self._record(op, title, [op.size], work)
            elif titles:
                self._record(op, title, [op.size + index], None)
            elif op.graph != "capture" or "coalesced" in title:
                work.entry = self._record(op, title, [op.size], work)
        if op.name in ("batch", "uneven_gather") and op.graph != "capture":
            is_named = op.name != "batch"
            work.entry = self._record(op, "ALLGATHER_" * is_named + "coalesced", None, work)
        return work

    def _launch(self, work, communicator):
        op = work.op
        for kind, peer in op.transfers or [("", None)]:
            ends = (self.number, peer) if kind == "send" else (peer, self.number)
            channel = (communicator, ends if kind else None)
            self._met[channel] += 1
            meeting = self.job.meetings[channel, self._met[channel]]
            meeting[self.number] = work
            work.meetings.append((meeting, kind))
        work.after = [*self._gate, *filter(None, [self._last_on.get(communicator)])]
        self._last_on[communicator] = work
        (self._async if op.is_async else self._gate).append(work)
        self.unfinished.append(work)
        if not self.job.blocks and not op.graph:
            self.watched.append(work)
            self._status_of(op.group)["last_enqueued_collective"] = work.number

    def _can_finish(self, work):
        op, members = work.op, self.groups[work.op.group]
        if self.is_gpu_dead or op.group in self.job.cut:
            return False
        for meeting, kind in work.meetings:
            is_source = kind == "send" or (op.name == "broadcast" and self.number == members[0])
            if is_source and op.size < 8:  # It fits NCCL's buffer.
                continue
            works = list(meeting.values())
            if len(works) < (2 if kind else len(members)) or not all(w.started for w in works):
                return False
            if not kind and any((w.op.name, w.op.size) != (op.name, op.size) for w in works):
                return False
        return True

    def _status_of(self, group):
        kinds = ("enqueued", "started", "completed")
        return self._status.setdefault(group, {f"last_{kind}_collective": -1 for kind in kinds})

    def _record(self, op, title, shape, work):
        self._status_of(op.group)
        entry = {
            "record_id": self._recorded,
            "pg_id": list(self.groups).index(op.group),
            "process_group": (op.group, "undefined"),
            "collective_seq_id": self._collectives[op.group],
            "p2p_seq_id": self._sends[op.group],
            "profiling_name": f"nccl:{title}",
            "time_created_ns": self._recorded,
            **{f"{side}_sizes": [shape] * bool(shape) for side in ("input", "output")},
            **{f"{side}_dtypes": ["Float"] * bool(shape) for side in ("input", "output")},
            "retired": False,
            "is_p2p": bool(op.transfers and shape),
        }
        self._recorded += 1
        self._ring.append((entry, work, op))
        return entry

    def _dump(self, with_entries, with_stacks=False):
        assert self.job.release >= (2, 9), "an older torch's dumps differ, and must not be read"
        names, known = list(self.groups), self._status.items() if self._ring else ()
        dump = {"version": "2.9", "pg_status": {str(names.index(n)): status for n, status in known}}
        if with_entries:
            assert not self.job.blocks, "these entries point at events that may have been freed"
            self.entry_dumps += 1
            dump["entries"] = [self._dumped(*item, with_stacks) for item in self._ring]
        return dump

    def _dumped(self, entry, work, op, with_stacks):
        # An event that has not been used yet has nothing to wait for.
        is_unused = self._launching and work is self._launching[0]
        state = "completed" if work and (work.done or is_unused) else "scheduled"
        frames = [{"name": "train", "filename": "/code/train.py", "line": op.line}]
        return entry | {"state": state} | ({"frames": frames} if with_stacks else {})

    def _dump_json(self, with_entries, only_active):
        dump = self._dump(with_entries)
        for group, status in dump["pg_status"].items():
            dump["pg_status"][group] = {name: str(number) for name, number in status.items()}
        return json.dumps({name: part for name, part in dump.items() if part != []}).encode()

    def _load_recorder(self):
        job = self.job
        c10d = SimpleNamespace(
            ProcessGroupNCCL=object,
            _dump_nccl_trace=lambda *wanted: pickle.dumps(self._dump(*wanted[:2])),
            _dump_nccl_trace_json=self._dump_json,
        )
        world = SimpleNamespace(
            pg_names={name: name for name in self.groups},
            pg_group_ranks={n: {r: i for i, r in enumerate(rs)} for n, rs in self.groups.items()},
            pg_backend_config=dict.fromkeys(self.groups, "cuda:nccl"),
        )
        module = ModuleType("recorder")
        module.__package__ = recorder.__package__
        exec(_RECORDER, vars(module))
        module.os = SimpleNamespace(environ=job.env)
        module.sys = SimpleNamespace(
            modules={
                "torch": SimpleNamespace(
                    distributed=object(), __version__=job.version, __getattr__=None
                ),
                "torch._C._distributed_c10d": c10d,
                "torch.cuda.graphs": SimpleNamespace(graph=self._graph),
                "torch.distributed.distributed_c10d": SimpleNamespace(_world=world),
            }
        )
        return module
