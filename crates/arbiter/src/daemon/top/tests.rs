//! Frames of machines larger than the one that runs the tests.

use super::frame::lines;
use super::terminal::Size;
use crate::daemon::Failure;
use crate::daemon::status::{ClientStatus, CpuState, CpuStatus, Status};

/// A status in which CPU 0 is unmanaged, and each client holds the next two CPUs, the second of
/// them recalled.
fn machine(cpus: usize, clients: usize, name: &str) -> Result<Status, Failure> {
    let cpu = |cpu: usize| {
        let state = match cpu {
            0 => CpuState::Unmanaged,
            _ if cpu > 2 * clients => CpuState::Shared,
            _ if cpu % 2 == 1 => CpuState::Granted,
            _ => CpuState::Recalled,
        };
        CpuStatus { cpu, node: 0, physical_core: cpu, state, pid: None }
    };
    let client = |nth: usize| ClientStatus {
        id: nth as u64,
        pid: 100 + nth as i32,
        uid: 1000,
        name: name.to_owned(),
        demand: 3,
        demand_by_priority: [0, 0, 1, 0, 2, 0, 0, 0],
        cpus: (2 * nth + 1..cpus).take(2).collect(),
        forced_releases: 7,
        no_shared_hypertwins: false,
        one_numa_node: true,
        helper_pid: None,
        may_boost: false,
    };
    let (cpus, clients) = ((0..cpus).map(cpu).collect(), (0..clients).map(client).collect());
    Ok(Status { protocol: 1, isolating: false, boosting: false, cpus, clients })
}

const USUAL: Option<Size> = Some(Size { columns: 80, rows: 24 });

#[test]
fn a_small_machine_is_listed() {
    let expected = [
        "Clients: 1   Cores wanted: 3   Isolation: off",
        "CPUs: 1 unmanaged, 1 shared, 0 reserved, 1 granted, 1 recalled",
        "",
        "CPU  NODE STATE     PID     NAME",
        "0    0    unmanaged",
        "1    0    granted   100     server",
        "2    0    recalled  100     server",
        "3    0    shared",
        "",
        "KEY PID     UID    NAME            PRIORITY WANTED HELD FORCED CPUS",
        "A   100     1000   server          2,4      3      2    7      1-2 (one node)",
    ];
    assert_eq!(lines(&machine(4, 1, "server"), USUAL), expected);
    assert_eq!(lines(&machine(4, 1, "server"), None), expected);
}

#[test]
fn a_wide_screen_has_the_list_in_columns() {
    let frame = lines(&machine(31, 1, "server"), Some(Size { columns: 88, rows: 24 }));
    assert_eq!(frame[5], format!("{:<45}17   0    shared", "1    0    granted   100     server"));
    assert_eq!(frame[19], "15   0    shared");
}

#[test]
fn a_large_machine_is_mapped_and_clients_that_do_not_fit_are_counted() {
    let frame = lines(&machine(256, 30, "server"), USUAL);
    assert_eq!(
        frame[4],
        "0    -AaBbCcD dEeFfGgH hIiJjKkL lMmNnOoP pQqRrSsT tUuVvWwX xYyZz#!# !#!#!..."
    );
    assert_eq!(frame[7], format!("192 {}", " ........".repeat(8)));
    assert_eq!((frame.len(), &frame[23][..]), (24, "... and 17 more clients"));
    assert_eq!(lines(&machine(256, 30, "server"), None).len(), 6 + 256 + 30);
}

#[test]
fn every_frame_fits_and_is_printable() {
    let name = "\x1b[2J\n\u{9b}\u{202e}\u{754c}";
    let machines = [(1, 0), (8, 40), (256, 3), (1024, 40)].map(|(a, b)| machine(a, b, name));
    let is_printable = |line: &String| line.bytes().all(|byte| (b' '..=b'~').contains(&byte));
    for status in machines.iter().chain([&Err(name.to_owned())]) {
        assert!(lines(status, None).iter().all(is_printable));
        for columns in [1, 12, 43, 80, 300] {
            for rows in [1, 4, 5, 6, 7, 24, 100] {
                let frame = lines(status, Some(Size { columns, rows }));
                assert!((1..=rows).contains(&frame.len()));
                assert!(frame.iter().all(|line| line.len() <= columns && is_printable(line)));
            }
        }
    }
}
