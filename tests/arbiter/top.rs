//! `top`, on a pipe and on a terminal.

use std::fs::File;
use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::process::{Child, Command, Stdio};

use nix::fcntl::OFlag;
use nix::pty::{PtyMaster, grantpt, posix_openpt, ptsname_r, unlockpt};
use nix::sys::signal::{Signal, kill};
use nix::sys::termios::tcgetattr;
use nix::unistd::Pid;
use support::daemon::Daemon;
use support::hold_until;

use crate::{NO_FORCE, one_core};

const ENTER: &str = "\x1b[?1049h";
const LEAVE: &str = "\x1b[?25h\x1b[?1049l";

fn top(daemon: &Daemon) -> Command {
    let mut command = daemon.command(&["arbiter", "top", "--interval-ms", "5"]);
    command.env("TERM", "xterm");
    command
}

/// Killed on drop.
struct Running(Child);

impl Running {
    fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.0.id() as i32), signal).unwrap();
    }

    fn succeeds(&mut self) -> bool {
        hold_until("top ends", || self.0.try_wait().unwrap().is_some());
        self.0.wait().unwrap().success()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = (self.0.kill(), self.0.wait());
    }
}

struct Terminal {
    user: PtyMaster,
    device: File,
    unread: String,
}

impl Terminal {
    fn open() -> Terminal {
        let flags = OFlag::O_RDWR | OFlag::O_NOCTTY | OFlag::O_CLOEXEC | OFlag::O_NONBLOCK;
        let user = posix_openpt(flags).unwrap();
        grantpt(&user).and_then(|()| unlockpt(&user)).unwrap();
        let mut options = File::options();
        options.read(true).write(true).custom_flags(libc::O_NOCTTY);
        let device = options.open(ptsname_r(&user).unwrap()).unwrap();
        Terminal { user, device, unread: String::new() }
    }

    fn start(&self, command: &mut Command) -> Running {
        let device = || self.device.try_clone().unwrap();
        Running(command.stdin(device()).stdout(device()).spawn().unwrap())
    }

    /// Reads up to the end of `text`.
    #[track_caller]
    fn expect(&mut self, text: &str) {
        hold_until(&format!("the terminal gets {text:?}"), || {
            let _ = self.user.read_to_string(&mut self.unread);
            self.unread.contains(text)
        });
        self.unread.drain(..self.unread.find(text).unwrap() + text.len());
    }
}

#[test]
fn a_pipe_gets_plain_frames_that_name_the_holder() {
    let (daemon, cpu) = one_core(&NO_FORCE);
    let holder = daemon.cast(&["holder", "5", "polite"]);
    hold_until("the holder has the core", || daemon.cpus_of(holder.pid()) == cpu);
    let text = daemon.run(&["top", "--count", "3", "--interval-ms", "1"]).unwrap();
    let held = format!("granted   {:<7} player\n", holder.pid());
    assert!(text.matches(&held).count() == 3 && !text.contains('\x1b'), "{text}");
}

#[test]
fn it_outlasts_the_daemon_and_ends_quietly_when_the_pipe_closes() {
    let (mut daemon, _) = one_core(&[]);
    let mut top =
        Running(top(&daemon).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap());
    let mut lines = BufReader::new(top.0.stdout.take().unwrap()).lines();
    let mut expect = |text| hold_until(text, || lines.next().unwrap().unwrap() == text);
    expect("No clients.");
    daemon.process.end_with(Signal::SIGKILL);
    expect("Waiting for the arbiter.");
    daemon.restart();
    expect("No clients.");
    drop(lines);
    assert!(top.succeeds());
    assert_eq!(std::io::read_to_string(top.0.stderr.take().unwrap()).unwrap(), "");
}

#[test]
fn the_terminal_is_left_as_it_was() {
    let ((daemon, _), mut terminal) = (one_core(&[]), Terminal::open());
    let before = tcgetattr(&terminal.device).unwrap();
    for signal in [None, Some(Signal::SIGINT), Some(Signal::SIGTERM), Some(Signal::SIGTSTP)] {
        let mut top = terminal.start(&mut top(&daemon));
        terminal.expect(ENTER);
        terminal.expect("No clients.");
        assert_ne!(tcgetattr(&terminal.device).unwrap(), before);
        match signal {
            Some(signal) => top.signal(signal),
            None => terminal.user.write_all(b"xq").unwrap(),
        }
        terminal.expect(LEAVE);
        if signal == Some(Signal::SIGTSTP) {
            let stat = format!("/proc/{}/stat", top.0.id());
            hold_until("it stops", || std::fs::read_to_string(&stat).unwrap().contains(") T "));
            assert_eq!(tcgetattr(&terminal.device).unwrap(), before);
            top.signal(Signal::SIGCONT);
            terminal.expect(ENTER);
            terminal.user.write_all(b"q").unwrap();
            terminal.expect(LEAVE);
        }
        assert!(top.succeeds());
        assert_eq!(tcgetattr(&terminal.device).unwrap(), before);
    }
}

#[test]
fn the_last_counted_frame_stays_on_the_terminal() {
    let ((daemon, _), mut terminal) = (one_core(&[]), Terminal::open());
    let mut top = terminal.start(top(&daemon).args(["--count", "2"]));
    terminal.expect(LEAVE);
    terminal.expect("No clients.\r\n");
    assert!(top.succeeds());
}
