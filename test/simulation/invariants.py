"""What must hold after every run. Each check yields what it finds wrong."""

from itertools import pairwise

from simulation.host import STALLS
from trainlaunch.coordinator.phases import LAUNCH, RESET, SHARE


def shares_fate(host):
    return host.world.scenario.shares_fate


def every_live_host_ends(world):
    for host in world.hosts:
        if host.is_running or len(host.finishes) > 1 or (host.has_left and not host.finishes):
            yield f"{host.name} is {host.state.status.name} after {len(host.finishes)} verdict(s)"


def orders_make_sense(world):
    for host in world.hosts:
        yield from (f"{host.name} {offence}" for offence in host.offences)
        if [beginning.phase.number for beginning in host.begun] != list(range(len(host.begun))):
            yield f"{host.name} skipped or repeated a phase"
        if any(f.verdict.cause and f.verdict.cause.headline == "late" for f in host.finishes):
            yield f"{host.name} heeded a message from an earlier phase"


def linked_hosts_give_one_verdict(world):
    leader, *followers = world.hosts
    for host in followers:
        linked = host.finishes and not (host.lost_a_link or host.ended_unlinked)
        if linked and shares_fate(host) and host.finishes != leader.finishes:
            yield f"{host.name} has {host.finishes}, and the leader {leader.finishes}"


def no_host_restarts_alone(world):
    """Nor does it launch at all, unless every host was there at the end of the phase before."""
    for host in filter(shares_fate, world.hosts):
        for began in host.begun:
            together = began.leader_has_begun and began.hosts_ready == len(world.hosts)
            if began.phase.name in (RESET, LAUNCH) and (began.after_loss or not together):
                yield f"{host.name} began {began.phase} without the others"


def no_restart_after_a_stop(world):
    """A follower may be told to, while its stop is on its way to the leader. It starts nothing."""
    for host in (h for h in world.hosts if not (h.number and shares_fate(h))):
        for began in host.begun:
            if began.phase.name in (RESET, LAUNCH) and began.after_stop:
                yield f"{host.name} began {began.phase} after a stop"


def no_restart_without_the_checkpoints(world):
    task, _ = world.scenario.failing_task or ("", 0)
    for host in world.hosts:
        for before, phase in pairwise(began.phase for began in host.begun):
            restarts = (
                phase.name == RESET and phase.attempt > 1 and phase.outline.shares_checkpoints
            )
            if restarts and (before.name != SHARE or task == SHARE):
                yield f"{host.name} began {phase} without the others' checkpoints"


def no_success_unless_every_rank_succeeded(world):
    checked = set()
    for host in world.hosts:
        if not host.finishes or (verdict := host.finishes[0].verdict).exit_code:
            continue
        last = [began.phase for began in host.begun if began.phase.name == LAUNCH][-1]
        if shares_fate(host) and (last, verdict) in checked:
            continue
        peers = [host]
        if shares_fate(host):
            checked.add((last, verdict))
            peers = world.hosts
        exits = [peer.exits.get(last.number) for peer in peers]
        if None in exits:
            is_right = False
        elif verdict.stop:
            # The table of stops: a rank has saved, and the others died of the signal at worst.
            codes = {exit.code for exit in exits}
            is_right = 0 in codes and codes <= {0, 143}
        else:
            is_right = last.is_training and not any(exit.code for exit in exits)
        if not is_right:
            yield f"{host.name} has {verdict} after {exits[:8]}"


def a_lone_mishap_is_blamed_on_its_host(world):
    """Both sides of a partition can only blame the other, so that is left out."""
    if [mishap.kind for mishap in world.struck] not in (["kill"], ["power cut"], ["freeze"]):
        return
    victim = world.hosts[world.struck[0].host]
    # A host that left at join_timeout, before the answer to its hello came, is lost as well.
    lost = {victim.name, *(h.name for h in world.hosts[1:] if h.has_left and not h.was_admitted)}
    for host in world.hosts:
        cause = host.finishes and host.finishes[0].verdict.cause
        if cause and cause.headline.startswith("Lost the host") and cause.host not in lost:
            yield f"{host.name} blames {cause.host}, not {victim.name}"


def is_undisturbed(world):
    job = world.scenario
    return not (world.struck or job.failing_task or job.settings.join_timeout < 60)


def hosts_that_are_apart_only_share_news(world):
    for host in () if world.scenario.shares_fate else world.hosts:
        if any(began.phase.attempt > 1 for began in host.begun):
            yield f"{host.name} restarted"
        cause = host.finishes and host.finishes[0].verdict.cause
        if cause and cause.hung:
            yield f"{host.name} was ended for a stall of its own ranks"
        last = host.begun[-1].phase if host.begun else None
        exit = host.exits.get(max(host.exits, default=0))
        trained = last and last.is_training and last.follows_launch
        if trained and exit and exit.terminated and not host.stopped:
            yield f"{host.name} was halted by another host"


def hosts_that_are_apart_hear_the_first_cause(world):
    """A host has it soon after the leader does, even if it joins only later."""
    leader, *others = world.hosts
    if not is_undisturbed(world) or leader.heard_at >= leader.script_ended_at:
        return
    for host in others:
        due = max(leader.heard_at, host.admitted_at) + 10 * world.scenario.longest_delay
        if host.script_ended_at > due and host.state.first_cause != leader.state.first_cause:
            yield f"{host.name} knows of {host.state.first_cause}, not {leader.state.first_cause}"


def the_rendezvous_is_explained_truly_and_once(world):
    job = world.scenario
    for host in world.hosts:
        if any(unmet.is_final for _, unmet in host.unmet) and job.world != "rank 0 everywhere":
            yield f"{host.name} found a conflict: {host.unmet}"
        if (
            host.unmet
            and job.world != "rank 0 everywhere"
            and is_undisturbed(world)
            and job.longest_delay < 1
        ):
            yield f"{host.name} warned of a healthy job: {host.unmet}"
        if len(set(host.unmet)) < len(host.unmet):
            yield f"{host.name} repeated itself: {host.unmet}"


def an_undisturbed_job_does_what_its_script_says(world):
    job = world.scenario
    if not (is_undisturbed(world) and all(map(shares_fate, world.hosts))):
        return
    scripts, stalls, fails = (script for script, _ in job.scripts), 0, False
    for outline in job.launches:
        hangs = outline.restartable and job.settings.hang_timeout
        for _ in range(1 + job.settings.max_restarts * outline.restartable):
            script = next(scripts)
            stalls += STALLS * (script == "stall" and outline.restartable and not hangs)
            fails = script not in ("succeed", "stall") and (script != "hang" or bool(hangs))
            if not fails or script == "crash for good":
                break
        if fails:
            break
    for host in world.hosts:
        if host.finishes and bool(host.finishes[0].verdict.exit_code) != fails:
            yield f"{host.name} has {host.finishes[0].verdict}"
        if len(host.stalls_found) != stalls:
            yield f"{host.name} told of {len(host.stalls_found)} of {stalls} stalls"


CHECKS = (
    every_live_host_ends,
    orders_make_sense,
    linked_hosts_give_one_verdict,
    no_host_restarts_alone,
    no_restart_after_a_stop,
    no_restart_without_the_checkpoints,
    no_success_unless_every_rank_succeeded,
    a_lone_mishap_is_blamed_on_its_host,
    an_undisturbed_job_does_what_its_script_says,
    hosts_that_are_apart_only_share_news,
    hosts_that_are_apart_hear_the_first_cause,
    the_rendezvous_is_explained_truly_and_once,
)


def breaches(world):
    """By check, the first thing that it found."""
    found = {check.__name__: next(check(world), None) for check in CHECKS}
    return {name: what for name, what in found.items() if what}
