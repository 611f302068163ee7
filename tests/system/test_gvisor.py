"""On Linux, with the two readings that differ under gVisor made to read as they do there."""

from tests.system.helpers import linux_only, run_python

pytestmark = linux_only

SANDBOX = """
    import os, re, resource

    def getrusage(who, real=resource.getrusage):
        usage = real(who)
        return resource.struct_rusage((*usage[:3], *[0] * 13))

    resource.getrusage = getrusage
    from memsafe._system import linux, process_usage, processes, trim_heap

    def read(path, real=linux.read):
        text = real(path)
        if path.endswith("smaps"):
            pattern = rb"Private_Dirty: +\\d+( kB\\n.*\\nAnonymous: +(\\d+))"
            return re.sub(pattern, rb"Private_Dirty: \\2\\1", text)
        return text

    linux.read = read
"""


def test_growth_shows_without_page_faults():
    output = run_python(f"""{SANDBOX}
    before_bytes, sleeps = processes.activity()
    kept = b"x" * (64 << 20)
    print(processes.activity()[0] - before_bytes >> 20, sleeps)
    """)
    grown_mib, sleeps = output.split()
    assert 63 <= int(grown_mib) <= 68 and sleeps == "None"


def test_a_fork_is_measured_from_its_start_by_itself_and_by_its_parent():
    output = run_python(f"""{SANDBOX}
    import signal

    inherited = b"x" * (200 << 20)
    if not (pid := os.fork()):
        trim_heap()
        print(process_usage(os.getpid()).private_bytes >> 20)
        kept = b"x" * (64 << 20)
        print(process_usage(os.getpid()).private_bytes >> 20, flush=True)
        os.kill(os.getpid(), signal.SIGSTOP)
    os.waitpid(pid, os.WUNTRACED)
    print(process_usage(pid).private_bytes >> 20, process_usage(os.getpid()).private_bytes >> 20)
    os.kill(pid, signal.SIGKILL)
    """)
    idle_mib, grown_mib, seen_mib, parent_mib = map(int, output.split())
    assert idle_mib < 12 and 64 <= grown_mib < 80 and 64 <= seen_mib < 80 and parent_mib >= 200
