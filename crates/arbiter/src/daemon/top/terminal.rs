//! Takes over the terminal for `top`, and restores it afterwards.

use std::io::{self, IsTerminal, Write};
use std::os::fd::AsFd;
use std::time::Instant;

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::signal::{SigSet, Signal, raise};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::sys::termios::{
    InputFlags, LocalFlags, SetArg, SpecialCharacterIndices, Termios, tcgetattr, tcsetattr,
};

use crate::sys;

/// Escape codes that switch to the alternate screen and hide the cursor, and that undo both.
const ENTER: &str = "\x1b[?1049h\x1b[?25l";
const LEAVE: &str = "\x1b[?25h\x1b[?1049l";
const ERASE_REST_OF_ROW: &str = "\x1b[K";

#[derive(Clone, Copy)]
pub(super) struct Size {
    pub(super) columns: usize,
    pub(super) rows: usize,
}

pub(super) fn can_redraw() -> bool {
    io::stdout().is_terminal() && std::env::var_os("TERM").is_none_or(|kind| kind != "dumb")
}

pub(super) fn size() -> Size {
    let (columns, rows) = sys::terminal_size(io::stdout().as_fd()).unwrap_or((80, 24));
    Size { columns, rows }
}

/// Overwrites the previous frame row by row, because clearing the screen first would flicker.
pub(super) fn draw(lines: &[String]) -> io::Result<()> {
    let Size { columns, rows } = size();
    let row = |row: usize| {
        let line = lines.get(row).map_or("", String::as_str);
        // After a full row the cursor is still on the last character, which would be erased.
        let erase = if line.len() < columns { ERASE_REST_OF_ROW } else { "" };
        format!("\x1b[{};1H{line}{erase}", row + 1)
    };
    send(&(0..rows).map(row).collect::<String>())
}

fn send(text: &str) -> io::Result<()> {
    io::stdout().write_all(text.as_bytes())?;
    io::stdout().flush()
}

pub(super) enum Event {
    Quit,
    Redraw,
    Deadline,
}

pub(super) struct Terminal {
    signals: SignalFd,
    /// The settings to put back, if standard input is a terminal.
    keyboard: Option<Termios>,
}

impl Terminal {
    pub(super) fn take_over() -> io::Result<Terminal> {
        use Signal::{SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGTSTP, SIGWINCH};
        let handled = SigSet::from_iter([SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGTSTP, SIGWINCH]);
        handled.thread_block()?;
        let signals = SignalFd::with_flags(&handled, SfdFlags::SFD_CLOEXEC)?;
        let terminal = Terminal { signals, keyboard: tcgetattr(io::stdin()).ok() };
        terminal.enter()?;
        Ok(terminal)
    }

    fn enter(&self) -> io::Result<()> {
        if let Some(mut settings) = self.keyboard.clone() {
            settings.local_flags -= LocalFlags::ICANON | LocalFlags::ECHO;
            // Turn off flow control: Ctrl-S would block a write, and signals are not read
            // meanwhile.
            settings.input_flags -= InputFlags::IXON;
            settings.control_chars[SpecialCharacterIndices::VMIN as usize] = 1;
            tcsetattr(io::stdin(), SetArg::TCSANOW, &settings)?;
        }
        send(ENTER)
    }

    fn leave(&self) {
        let _ = send(LEAVE);
        if let Some(settings) = &self.keyboard {
            let _ = tcsetattr(io::stdin(), SetArg::TCSANOW, settings);
        }
    }

    pub(super) fn next_event(&mut self, deadline: Instant) -> io::Result<Event> {
        let stdin = io::stdin();
        loop {
            let keys = self.keyboard.as_ref().map(|_| stdin.as_fd());
            let files = [self.signals.as_fd()].into_iter().chain(keys);
            let mut files: Vec<_> = files.map(|it| PollFd::new(it, PollFlags::POLLIN)).collect();
            let left = deadline.saturating_duration_since(Instant::now());
            match ppoll(&mut files, Some(left.into()), None) {
                Ok(0) => return Ok(Event::Deadline),
                Ok(_) if files[0].any() == Some(true) => return self.handle_signal(),
                Ok(_) if is_told_to_quit(&stdin) => return Ok(Event::Quit),
                Ok(_) | Err(Errno::EINTR) => {}
                Err(error) => return Err(error.into()),
            }
        }
    }

    fn handle_signal(&mut self) -> io::Result<Event> {
        match self.signals.read_signal()?.map(|signal| signal.ssi_signo.cast_signed()) {
            Some(libc::SIGWINCH) | None => {}
            Some(libc::SIGTSTP) => {
                self.leave();
                raise(Signal::SIGSTOP)?;
                self.enter()?;
            }
            Some(_) => return Ok(Event::Quit),
        }
        Ok(Event::Redraw)
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        self.leave();
    }
}

/// Reads the keys that are waiting. A terminal that has hung up counts as `q`.
fn is_told_to_quit(keyboard: impl AsFd) -> bool {
    let mut keys = [0; 64];
    match nix::unistd::read(keyboard, &mut keys) {
        Ok(count @ 1..) => keys[..count].contains(&b'q'),
        Err(Errno::EAGAIN | Errno::EINTR) => false,
        _ => true,
    }
}
