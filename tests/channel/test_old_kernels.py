"""Before Linux 5.16 a thread can sleep on only one futex. Some sandboxes forbid the newer call."""

import errno

import pytest

WITHOUT_FUTEX_WAITV = """
import ctypes, struct, sys, pytest

FUTEX_WAITV, error = 449, int(sys.argv[1])
LOAD, JUMP_IF_EQUAL, RETURN, FAIL, ALLOW = 0x20, 0x15, 0x06, 0x50000, 0x7FFF0000
PR_SET_SECCOMP, PR_SET_NO_NEW_PRIVS, FILTER = 22, 38, 2
steps = [
    (LOAD, 0, 0, 0),
    (JUMP_IF_EQUAL, 0, 1, FUTEX_WAITV),
    (RETURN, 0, 0, FAIL | error),
    (RETURN, 0, 0, ALLOW),
]
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
libc = ctypes.CDLL(None, use_errno=True)
libc.prctl.argtypes = ctypes.c_int, ctypes.c_ulong, ctypes.c_void_p, ctypes.c_ulong, ctypes.c_ulong
assert libc.prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0
program = struct.pack("HP", len(steps), ctypes.addressof(code))
assert libc.prctl(PR_SET_SECCOMP, FILTER, program, 0, 0) == 0
assert (libc.syscall(FUTEX_WAITV, 0, 0, 0, 0, 0), ctypes.get_errno()) == (-1, error)
sys.exit(pytest.main(sys.argv[2:]))
"""


@pytest.mark.parametrize("error", [errno.ENOSYS, errno.EPERM], ids=["old", "forbidden"])
def test_sleepers_are_woken_without_futex_waitv(python, error):
    cases = "xipc.contract.test_waking"
    if error == errno.EPERM:
        cases += "::test_more_signals_than_one_system_call_can_watch_each_wake_their_own_task"
    tests = ["-q", "--pyargs", cases, "--xipc-backend=host"]
    result = python("-c", WITHOUT_FUTEX_WAITV, str(error), *tests)
    assert result.returncode == 0, result.stdout + result.stderr
