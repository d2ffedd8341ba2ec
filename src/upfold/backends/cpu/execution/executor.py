"""The generated loops that run a whole plan, with no Python between its steps.

The caller deals each step's tasks out to the threads' queues and works too. A thread takes from the front of
its own queue, then from the back of the others'. A step ends when its tasks are done, so a worker that is
asleep or descheduled holds nobody up.
"""

from dataclasses import dataclass
from typing import ClassVar

from upfold.backends.axes import X, Y, Z
from upfold.backends.cpu.codegen.builder import Builder
from upfold.backends.cpu.codegen.records import Address, Number, Numbers, Record, Shared
from upfold.backends.cpu.execution.tables import HEADER, SCRATCH, Fault, Launch, PlanHeader, StepDescriptor
from upfold.backends.cpu.execution.task import Job, array_data
from upfold.backends.cpu.llvm.emitter import WORD
from upfold.backends.cpu.llvm.values import Int, Pointer

# A waiting thread offers its core to others after each round of spins, which takes a few microseconds. A
# worker goes to sleep after about a millisecond of rounds.
_SPINS_IN_ROUND = 256
_ROUNDS_BEFORE_SLEEP = 200

# A queue is one word: the next task in its low half, the end in its high half.
_HALF = 32
_LOW_HALF = (1 << _HALF) - 1


class PoolState(Record):
    """Words that different threads write lie two cache lines apart."""

    run_task = Address()
    acquire_lock = Address()
    release_lock = Address()
    yield_core = Address()
    workers = Address()
    resting = Shared()  # whether no run is expected soon, so that workers need not spin
    _gap0 = Numbers(10)
    taken = Shared()  # by a caller; others meanwhile work alone
    _gap1 = Numbers(15)
    job = Numbers(Job.size // WORD)
    unfinished = Shared()


class WorkerState(Record):
    queue = Shared()
    asleep = Shared()
    lock = Address()  # held while there is no reason to wake
    pool = Address()
    index = Number()
    _gap = Numbers(11)


def _shared_job(k: Builder, pool: PoolState) -> Job:
    return Job(k, pool.address + PoolState.fields["job"].offset)


def _run_task(k: Builder, pool: PoolState, job: Job, task: Int, thread: Int | int) -> None:
    number = k.local(WORD)
    k.write(number, task)
    scratch = array_data(k, job.arrays, SCRATCH) + PlanHeader(k, job.plan).scratch_bytes * thread
    k.call(pool.run_task, job.address, number, scratch)


def _has_tasks(queue: Int) -> Int:
    return (queue & _LOW_HALF) < (queue >> _HALF)


def _drain(k: Builder, pool: PoolState, queue: Pointer, own: bool, thread: Int, tally: list[Int]) -> None:
    """Runs tasks from `queue` until it is empty. `tally` holds their count."""
    with k.until_done(tally) as again:
        seen = k.atomic_load(queue)
        again.append(_has_tasks(seen))
        with (
            k.when(again[0], tally),
            k.when(k.compare_exchange(queue, seen, seen + 1 if own else seen - (1 << _HALF)), tally),
        ):
            task = seen & _LOW_HALF if own else (seen >> _HALF) - 1
            _run_task(k, pool, _shared_job(k, pool), task, thread)
            tally[0] += 1


def _work(k: Builder, pool: PoolState, thread: Int, caller: bool) -> None:
    """Takes part in the step under way.

    A worker looks at the job only while it has tasks to report. Until it does, the step cannot end, so the
    job cannot change under it.
    """
    tally = [k.integer(0)]
    _drain(k, pool, WorkerState.at(k, pool.workers, thread).queue, True, thread, tally)
    with k.when(tally[0] >= (0 if caller else 1)):
        threads = PlanHeader(k, _shared_job(k, pool).plan).threads
        with k.repeat(thread + 1, thread + threads, 1, tally) as other:
            victim = WorkerState.at(k, pool.workers, k.select(other < threads, other, other - threads))
            _drain(k, pool, victim.queue, False, thread, tally)
        k.atomic_update("add", pool.unfinished, tally[0] * -1)


def _spin(k: Builder, pool: PoolState, spins: Int) -> Int:
    k.isa.pause(k)
    with k.when((spins % _SPINS_IN_ROUND).equals(_SPINS_IN_ROUND - 1)):
        k.call(pool.yield_core)
    return spins + 1


def help_until(k: Builder, pool: PoolState, thread: Int, over: Pointer) -> None:
    """Makes a thread that is not the pool's own its worker number `thread`, until `over` is set."""
    mode = k.isa.flush_subnormals(k)
    queue, spins = WorkerState.at(k, pool.workers, thread).queue, [k.integer(0)]
    with k.until_done(spins) as again:
        spins[0] = _spin(k, pool, spins[0])
        with k.when(_has_tasks(k.atomic_load(queue))):
            _work(k, pool, thread, caller=False)
        again.append(k.atomic_load(over).equals(0))
    k.isa.restore_mode(k, mode)


@dataclass(frozen=True)
class Executor:
    """Takes the tuple of arrays. After a step with a `Fault` it leaves that in the scratch, and returns 1."""

    argument_count: ClassVar[int] = 1

    def generate(self, k: Builder) -> Int:
        plan = PlanHeader(k, array_data(k, k.arguments[0], HEADER))
        pool = PoolState(k, plan.pool)
        mode = k.isa.flush_subnormals(k)
        job, fault = Job(k, k.local(Job.size)), Fault(k, k.local(Fault.size))
        job.plan, job.arrays, job.fault = plan.address, k.arguments[0], fault.address
        k.atomic_store(fault.call, 0)
        has_pool = [plan.threads > 1]
        with k.when(has_pool[0], has_pool):
            has_pool[0] = k.atomic_update("xchg", pool.taken, 1).equals(0)
        with k.when(has_pool[0] & (k.atomic_load(pool.resting) > 0)):
            k.atomic_store(pool.resting, 0)
        with k.loop(0, plan.launch_count) as index, k.when(k.atomic_load(fault.call).equals(0)):
            launch = Launch.at(k, plan.launches, index)
            job.launch = launch.address
            in_turn, boxes = StepDescriptor(k, launch.descriptor).in_turn > 0, launch.boxes
            at_once = k.select(in_turn, boxes[Z] * boxes[Y] * boxes[X], launch.tasks)
            together = has_pool[0] & (at_once > 1)
            with k.when(together), k.loop(0, launch.tasks, at_once) as first:
                self._run_together(k, pool, job, first, at_once, plan.threads)
            with k.when(~together), k.loop(0, launch.tasks) as task:
                _run_task(k, pool, job, task, 0)
        with k.when(has_pool[0]):
            k.atomic_store(pool.taken, 0)
        k.isa.restore_mode(k, mode)
        failed = ~k.atomic_load(fault.call).equals(0)
        with k.when(failed):
            report = Fault(k, array_data(k, job.arrays, SCRATCH))
            k.atomic_store(report.call, k.atomic_load(fault.call))
            report.copy_from(fault)
        return failed.resized("i64")

    def _run_together(
        self, k: Builder, pool: PoolState, job: Job, first: Int, tasks: Int, threads: Int
    ) -> None:
        shared = _shared_job(k, pool)
        shared.plan, shared.arrays, shared.launch, shared.fault = job.plan, job.arrays, job.launch, job.fault
        k.atomic_store(pool.unfinished, tasks)
        busy = threads.at_most(tasks)
        with k.repeat(0, busy) as thread:
            worker = WorkerState.at(k, pool.workers, thread)
            start, end = (first + share * tasks // busy for share in (thread, thread + 1))
            k.atomic_store(worker.queue, start | end << _HALF)
            # A worker that dozes off just now misses this step, and the others take its share.
            with k.when(k.atomic_load(worker.asleep) > 0):
                k.atomic_store(worker.asleep, 0)
                k.call(pool.release_lock, worker.lock)
        _work(k, pool, k.integer(0), caller=True)
        spins = [k.integer(0)]
        with k.until_done(spins) as again:
            again.append(k.atomic_load(pool.unfinished) > 0)
            with k.when(again[0], spins):
                spins[0] = _spin(k, pool, spins[0])


@dataclass(frozen=True)
class WorkerLoop:
    """A worker thread's whole life. Takes its state."""

    argument_count: ClassVar[int] = 1

    def generate(self, k: Builder) -> None:
        worker = WorkerState(k, k.arguments[0])
        pool = PoolState(k, worker.pool)
        k.isa.flush_subnormals(k)
        spins = [k.integer(0)]
        with k.until_done(spins) as again:
            spins[0] = _spin(k, pool, spins[0])
            with k.when(_has_tasks(k.atomic_load(worker.queue)), spins):
                _work(k, pool, worker.index, caller=False)
                spins[0] = k.integer(0)
            weary = spins[0] > _SPINS_IN_ROUND * _ROUNDS_BEFORE_SLEEP
            with k.when(weary | (k.atomic_load(pool.resting) > 0), spins):
                k.atomic_store(worker.asleep, 1)
                k.call(pool.acquire_lock, worker.lock, k.integer(1, "i32"))
                spins[0] = k.integer(0)
            again.append(k.integer(1, "i1"))
