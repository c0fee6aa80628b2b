from harm_jobs import alarms, ends_well, server, serves

FORKS = """
    import gc
    from wedgewatch.collectors.rings.ring import RingFile
    from wedgewatch.recorder import state, vitals

    def stamp_new_names():
        for turn in range(1 << 30):
            with ww.waiting(f"queue {turn % 3000}", timeout=1):  # the child's name must still find room
                ww.note("turn", turn)  # takes the ring's lock
            if done.is_set():
                return

    def report_stacks():  # as the heartbeat does, but all the time
        while not done.is_set():
            vitals._threads(state.tables)

    def child():
        with ww.waiting(f"child {os.getpid()}"):
            (wait,) = RingFile(state.tables.ring.path).read(0).recording.waits
        found = (wait.op.name, gc.isenabled(), state.off)
        assert found == (f"child {os.getpid()}", True, {}), found
        ww.uninstall()

    if rank == 1:
        done = threading.Event()
        sys.setswitchinterval(1e-5)
        threads = [threading.Thread(target=work) for work in (stamp_new_names, report_stacks)]
        [thread.start() for thread in threads]
        for _ in range(40):
            with ww.waiting("fork", timeout=1):
                pid = os.fork()
            if not pid:
                try:
                    child()
                except BaseException:
                    sys.excepthook(*sys.exc_info())
                os._exit(0)
            assert os.waitpid(pid, 0)[1] == 0
        done.set()
        [thread.join() for thread in threads]
        sys.setswitchinterval(5e-3)
        assert gc.isenabled()
    dist.barrier()
"""


def test_forks_amid_the_stamps_of_other_threads_harm_neither_the_child_nor_the_rank(launch):
    job = launch(server(FORKS))
    job.poll(lambda: (job.folder / "flag-served").exists() or "Traceback" in job.log, "the forks")
    assert "Traceback" not in job.log, job.log
    serves(job)
    assert job.look().verdict == "healthy" and not alarms(job)
    ends_well(job)
