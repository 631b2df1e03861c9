//! Forbidding a system call, as a service manager or an older kernel would.

use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W, sock_filter};

/// Has the kernel answer `call` with `action`, a `SECCOMP_RET_` value, in the calling thread and
/// those that it starts. With `third_argument`, it does so only for calls that pass that.
pub fn forbid(call: libc::c_long, third_argument: Option<u32>, action: u32) {
    const NUMBER_OFFSET: u32 = 0;
    const THIRD_ARGUMENT_OFFSET: u32 = 32;
    let step = |code: u32, k, jf| sock_filter { code: code as u16, jt: 0, jf, k };
    let load = |offset| step(BPF_LD | BPF_W | BPF_ABS, offset, 0);
    let skip_unless = |value, steps| step(BPF_JMP | BPF_JEQ | BPF_K, value, steps);
    let mut filter = [
        load(NUMBER_OFFSET),
        skip_unless(call as u32, 3),
        load(THIRD_ARGUMENT_OFFSET),
        third_argument.map_or(skip_unless(0, 0), |value| skip_unless(value, 1)),
        step(BPF_RET | BPF_K, action, 0),
        step(BPF_RET | BPF_K, libc::SECCOMP_RET_ALLOW, 0),
    ];
    let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
    nix::sys::prctl::set_no_new_privs().unwrap();
    // SAFETY: the kernel copies the program, which is alive during the call.
    let result = unsafe { libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &program) };
    assert_eq!(result, 0);
}
