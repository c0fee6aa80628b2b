"""Threads that save or load beside a training loop, and threads that die, on real ranks."""

import pytest
from constructed import Builder
from harness import mentions, process

from wedgewatch.analyzers.analyze import analyze
from wedgewatch.evidence.history import Op

# Rank 0 trains on, while rank 1 waits for a call that rank 0 leaves to a thread.
TRAINING = """
    with ww.grace("imports"):
        group = dist.new_group()
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
        model(torch.ones(1)).backward()
        dist.barrier(group)
    def write():
        with open(os.devnull, "wb") as file:
            while True:
                file.write(bytes(1 << 20)); time.sleep(0.05)  # writes
    def train(background, awaited):
        for step in range(5):
            model(torch.ones(1)).backward()
            if step == 2:
                flag(rank)
                awaited() if rank else threading.Thread(target=background, name="saver", daemon=True).start()
    """
AWAITED = {"barrier": "lambda: dist.barrier(group)", "recv": "lambda: dist.recv(t, 0, group)"}


@pytest.mark.parametrize("awaited", AWAITED)
def test_a_thread_that_works_may_yet_make_the_awaited_call(launch, awaited):
    job = launch(TRAINING + f"train(lambda: write() or t, {AWAITED[awaited]})", always_busy=1)
    verdict = job.alarm()
    assert (verdict.cause, verdict.severity, verdict.culprits) == ("working", "warning", [0])
    assert 'thread "saver"' in verdict.summary and process(verdict, 0).site == job.site("writes")


@pytest.mark.parametrize("awaited", AWAITED)
def test_a_thread_that_is_parked_excuses_no_cycle(launch, awaited):
    verdict = launch(TRAINING + f"train(lambda: forever() or t, {AWAITED[awaited]})", always_busy=1).alarm()
    assert (verdict.cause, verdict.severity, verdict.confidence) == ("cycle", "critical", "likely")
    assert mentions(verdict.evidence, 'thread "saver" of rank 0')


@pytest.mark.parametrize(("doing", "severity"), [("write()", "warning"), ("time.sleep(999)", "critical")])
def test_an_awaited_thread_is_judged_by_its_own_work_while_the_main_one_waits(launch, doing, severity):
    program = f"train(lambda: (dist.barrier(group), {doing}), lambda: [dist.barrier(group) for _ in 'ab'])"
    job = launch(TRAINING + program + "  # sleeps", always_busy=1)
    verdict = job.alarm()
    assert (verdict.verdict, verdict.severity, verdict.culprits) == ("straggler", severity, [0])
    assert process(verdict, 0).site == job.site("writes" if severity == "warning" else "sleeps")


def test_a_pools_idle_worker_is_not_stuck(launch):
    verdict = launch("""
        from concurrent.futures import ThreadPoolExecutor
        group, pool = dist.new_group(), ThreadPoolExecutor(1)
        pool.submit(dist.barrier, group).result()
        ww.set_pending(1)
        dist.barrier(group) if rank else dist.all_reduce(t)
    """).alarm()
    assert (verdict.cause, verdict.culprits) == ("cycle", [0, 1])


def test_the_line_of_a_rank_whose_pool_gets_no_task_is_the_programs_own(launch):
    job = launch("""
        import asyncio
        async def stage():
            for _ in range(3):
                await asyncio.to_thread(dist.recv, t, 0)
            await asyncio.Event().wait()
        rank and asyncio.run(stage())  # loop
        ww.set_pending(1)
        while True:
            dist.send(t, 1)
    """)
    verdict = job.alarm()
    assert (verdict.culprits, process(verdict, 1).site) == ([1], job.site("loop"))


# Rank 1 hands a step to another thread, while rank 0 has a request pending.
HANDING_OVER = """
    import queue
    from concurrent.futures import ThreadPoolExecutor
    pool, requests, matrix = ThreadPoolExecutor(1), queue.Queue(), torch.ones(700, 700)
    def compute():
        while True: matrix @ matrix  # computes
    def engine(last_step):
        for _ in range(10):
            dist.send(requests.get(), 0)
        last_step()
    def serve(last_step):
        threading.Thread(target=engine, args=(last_step,), daemon=True).start()
        while True:
            dist.recv(t, 0); requests.put(t)
    while rank == 0:
        ww.set_pending(1); dist.send(t, 1); dist.recv(t, 1); ww.progress()
    """
HANDOVERS = {
    "future": "dist.recv(t, 0); pool.submit(STEP).result()",
    "polled future": "dist.recv(t, 0); future = pool.submit(STEP)\n    while not future.done(): time.sleep(0.05)",
    "stamped wait": "dist.recv(t, 0)\n    with ww.waiting('step'): pool.submit(STEP).result()",
    "engine thread": "serve(STEP)",
}


@pytest.mark.parametrize("handover", HANDOVERS)
def test_a_long_step_on_another_thread_is_only_a_warning(launch, handover):
    job = launch(HANDING_OVER + HANDOVERS[handover].replace("STEP", "compute"), stall_after=3)
    verdict = job.alarm()
    assert (verdict.severity, verdict.culprits) == ("warning", [1])
    assert job.site("computes") in verdict.summary or verdict.cause == "throttled"
    assert process(verdict, 1).waits_on == []


def test_so_is_a_step_with_no_line_of_the_programs_own(launch):
    model = "torch.nn.Sequential(*[torch.nn.Linear(700, 700).requires_grad_(False)] * 50_000)"
    program = f"model = {model}; dist.recv(t, 0); pool.submit(model, matrix).result()"
    verdict = launch(HANDING_OVER + program, stall_after=3).alarm()
    assert (verdict.severity, verdict.culprits) == ("warning", [1])


def test_so_is_a_compilation_on_another_thread(launch):
    program = """
    def unrolled(x):
        for _ in range(10**6):
            x = x + 1
        return x
    step = torch.compile(unrolled, backend="eager"); dist.recv(t, 0); pool.submit(step, t).result()
    """
    imports = "\n    import torch._dynamo; dist.barrier()"
    verdict = launch(imports + HANDING_OVER + program, stall_after=3).alarm()
    assert (verdict.cause, verdict.severity, verdict.culprits) == ("compiling", "warning", [1])


def test_so_are_many_short_backward_passes(launch):
    program = """
    def train():
        while True: (matrix.requires_grad_() @ matrix[0]).sum().backward()  # trains
    dist.recv(t, 0); pool.submit(train).result()
    """
    job = launch(HANDING_OVER + program, stall_after=3)
    verdict = job.alarm()
    assert job.site("trains") in verdict.summary or verdict.cause == "throttled"
    assert (verdict.severity, verdict.culprits) == ("warning", [1])


@pytest.mark.parametrize(("task", "severity"), [("compute", "warning"), ("time.sleep, 999", "critical")])
def test_a_step_in_a_child_is_a_warning_while_it_uses_a_cpu(launch, task, severity):
    program = f"""
    import concurrent.futures, multiprocessing
    children = concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("fork"))
    dist.recv(t, 0); children.submit({task}).result()
    """
    verdict = launch(HANDING_OVER + program, stall_after=3).alarm()
    assert (verdict.severity, verdict.culprits) == (severity, [1])


def test_of_a_pools_threads_the_one_with_a_task_is_named(launch):
    program = """
    def spin():
        while True: pass  # spins
    def step():
        dist.recv(t, 0); dist.send(t, 0)
    for _ in range(10):
        pool.submit(step).result()
    ThreadPoolExecutor(1).submit(spin).result()
    """
    job = launch(HANDING_OVER + program, stall_after=3)
    verdict = job.alarm()
    assert (verdict.severity, verdict.culprits) == ("critical", [1])
    assert process(verdict, 1).site == job.site("spins")


@pytest.mark.parametrize("handover", HANDOVERS)
def test_a_parked_step_on_another_thread_is_critical(launch, handover):
    program = HANDOVERS[handover].replace("STEP", "lambda: time.sleep(999)")
    verdict = launch(HANDING_OVER + program, stall_after=3).alarm()
    assert (verdict.severity, verdict.culprits) == ("critical", [1])
    assert ("waiting for another thread" in verdict.summary) == (handover == "future")


def test_its_work_excuses_a_cycle_only_until_max_busy(launch):
    job = launch(TRAINING + f"train(lambda: write() or t, {AWAITED['barrier']})", always_busy=1, max_busy=2)
    verdict = job.alarm()
    assert (verdict.cause, verdict.severity) == ("cycle", "critical")


def test_without_a_clock_such_a_cycle_is_a_warning(launch):
    verdict = launch(TRAINING + f"train(lambda: forever() or t, {AWAITED['barrier']})").alarm()
    assert (verdict.cause, verdict.severity) == ("cycle", "warning")


DYING = """
    def work(ops):
        for _ in range(ops):
            dist.all_reduce(t)
        raise LookupError("a prompt")  # raises
    def run(ops):
        thread = threading.Thread(target=work, args=(ops,), name="engine")
        thread.start(); thread.join()
    ww.set_pending(1)
    while rank:
        dist.all_reduce(t)
    """


def test_the_death_of_the_thread_that_made_the_ops_is_the_cause(launch):
    job = launch(DYING + "run(3); forever()")
    verdict = job.alarm()
    assert (verdict.cause, verdict.culprits) == ("exception", [0])
    assert 'thread "engine", which died of LookupError' in verdict.summary and "prompt" not in verdict.summary
    assert process(verdict, 0).site == job.site("raises")
    assert "LookupError: a prompt" in job.log  # Python has still printed it


def test_a_thread_that_has_died_is_in_the_summary_of_a_rank_that_waits_for_a_thread(launch):
    own_hook = "threading.excepthook = print; "
    job = launch(DYING + own_hook + "import queue; dist.all_reduce(t); run(0); queue.Queue().get()  # waits")
    verdict = job.alarm()
    assert 'after its thread "engine" died of LookupError' in verdict.summary
    assert process(verdict, 0).site == job.site("waits")


@pytest.mark.parametrize(("ending", "culprits"), [("1 / 0", [1]), ("return", [0, 1])])
def test_a_cycle_that_a_threads_death_has_closed_is_its_ranks_fault(launch, ending, culprits):
    job = launch(f"""
        def sender():
            for _ in range(10):
                dist.send(t, 0)
            {ending}  # ends
        rank and threading.Thread(target=sender).start()
        ww.set_pending(1)
        while True:
            dist.recv(torch.zeros_like(t), 1 - rank)  # receives
    """)
    verdict = job.alarm()
    assert (verdict.cause, verdict.culprits) == ("cycle", culprits)
    assert process(verdict, 1).site == job.site("ends" if culprits == [1] else "receives")


@pytest.mark.parametrize(("delay", "culprits"), [(0, [1]), (2, [0, 1])])
def test_so_is_the_death_of_a_thread_that_makes_no_calls_unless_it_comes_later(launch, delay, culprits):
    program = f"""
    threading.Thread(target=engine, args=(requests.get,), daemon=True).start()
    for step in range(11):
        dist.recv(t, 0); step < 10 and requests.put(t)
    threading.Timer({delay}, lambda: 1 / 0).start()
    dist.recv(t, 0)
    """
    verdict = launch(HANDING_OVER + program, stall_after=3).alarm()
    assert (verdict.cause, verdict.culprits) == ("cycle", culprits)


def test_otherwise_it_is_only_evidence(launch):
    verdict = launch(DYING + "dist.all_reduce(t); run(0); time.sleep(999)").alarm()
    assert "engine" not in verdict.summary and mentions(verdict.evidence, 'thread "engine" of rank 0 died')


def test_a_rank_without_a_stack_is_not_placed_at_another_threads_line():
    job = Builder(2)
    job.collective(site="train.py:9")
    job.collective([0], blocks=True)
    job.stamp(1, Op("heartbeat", "waiting", site="beat.py:3", thread=1), False)
    evidence = job.finish()
    evidence.known_stalled = True
    assert process(analyze(evidence), 1).site == "train.py:9"
