//! Takes over the terminal for `top`, and restores it afterwards.

use std::io::{self, IsTerminal, Write};
use std::os::fd::AsFd;
use std::time::Instant;

use crossterm::terminal::{self, Clear, ClearType, EnterAlternateScreen, LeaveAlternateScreen};
use crossterm::{cursor, execute, queue, style};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::signal::{SigSet, Signal, raise};
use nix::sys::signalfd::{SfdFlags, SignalFd};

/// In raw mode these keys send no signals.
const CTRL_C: u8 = 0x03;
const CTRL_Z: u8 = 0x1a;

#[derive(Clone, Copy)]
pub(super) struct Size {
    pub(super) columns: usize,
    pub(super) rows: usize,
}

pub(super) fn can_redraw() -> bool {
    io::stdout().is_terminal() && std::env::var_os("TERM").is_none_or(|kind| kind != "dumb")
}

pub(super) fn size() -> Size {
    let known = terminal::window_size().ok().filter(|it| it.columns > 0 && it.rows > 0);
    known.map_or(Size { columns: 80, rows: 24 }, |it| Size {
        columns: it.columns.into(),
        rows: it.rows.into(),
    })
}

/// Overwrites the previous frame row by row, because clearing the screen first would flicker.
pub(super) fn draw(lines: &[String]) -> io::Result<()> {
    let (Size { columns, rows }, mut frame) = (size(), Vec::new());
    for row in 0..rows {
        let line = lines.get(row).map_or("", String::as_str);
        queue!(frame, cursor::MoveTo(0, row as u16), style::Print(line))?;
        // After a full row the cursor is still on the last character, which would be erased.
        if line.len() < columns {
            queue!(frame, Clear(ClearType::UntilNewLine))?;
        }
    }
    io::stdout().write_all(&frame).and_then(|()| io::stdout().flush())
}

pub(super) enum Event {
    Quit,
    Redraw,
    Deadline,
}

pub(super) struct Terminal {
    signals: SignalFd,
    has_keyboard: bool,
}

impl Terminal {
    pub(super) fn take_over() -> io::Result<Terminal> {
        use Signal::{SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGTSTP, SIGWINCH};
        let handled = SigSet::from_iter([SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGTSTP, SIGWINCH]);
        handled.thread_block()?;
        let signals = SignalFd::with_flags(&handled, SfdFlags::SFD_CLOEXEC)?;
        let terminal = Terminal { signals, has_keyboard: io::stdin().is_terminal() };
        terminal.enter()?;
        Ok(terminal)
    }

    fn enter(&self) -> io::Result<()> {
        if self.has_keyboard {
            terminal::enable_raw_mode()?;
        }
        execute!(io::stdout(), EnterAlternateScreen, cursor::Hide)
    }

    fn leave(&self) {
        let _ = (
            execute!(io::stdout(), cursor::Show, LeaveAlternateScreen),
            terminal::disable_raw_mode(),
        );
    }

    pub(super) fn next_event(&mut self, deadline: Instant) -> io::Result<Event> {
        let stdin = io::stdin();
        loop {
            let keys = self.has_keyboard.then(|| stdin.as_fd());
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
        Ok(count @ 1..) if keys[..count].contains(&CTRL_Z) => raise(Signal::SIGTSTP).is_err(),
        Ok(count @ 1..) => keys[..count].iter().any(|&key| matches!(key, b'q' | b'Q' | CTRL_C)),
        Err(Errno::EAGAIN | Errno::EINTR) => false,
        _ => true,
    }
}
