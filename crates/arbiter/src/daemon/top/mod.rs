//! The `top` command, which shows the daemon's status at intervals.

mod cores;
mod frame;
mod terminal;
#[cfg(test)]
mod tests;

use std::io::{self, Write};
use std::time::{Duration, Instant};

use super::Failure;
use super::status::Status;
use crate::Options;
use terminal::{Event, Terminal};

pub(super) struct Top {
    pub(super) options: Options,
    pub(super) interval: Duration,
    /// How many frames to show, if there is a limit.
    pub(super) count: Option<u64>,
}

impl Top {
    pub(super) fn run(&self) -> Result<(), Failure> {
        match if terminal::can_redraw() { self.redraw() } else { self.print() } {
            Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
                Err(format!("cannot print: {error}"))
            }
            _ => Ok(()),
        }
    }

    /// Prints frames one after another. It changes no terminal settings, so it needs no signal
    /// handling to restore them.
    fn print(&self) -> io::Result<()> {
        for shown in 1.. {
            print_lines(&frame::lines(&Status::fetch(&self.options), None))?;
            if self.count == Some(shown) {
                break;
            }
            io::stdout().write_all(b"\n")?;
            std::thread::sleep(self.interval);
        }
        Ok(())
    }

    fn redraw(&self) -> io::Result<()> {
        let mut terminal = Terminal::take_over()?;
        for shown in 1.. {
            let status = Status::fetch(&self.options);
            let lines = || frame::lines(&status, Some(terminal::size()));
            if self.count == Some(shown) {
                // The last frame stays in view, on the ordinary screen.
                drop(terminal);
                return print_lines(&lines());
            }
            let next_frame = Instant::now() + self.interval;
            loop {
                terminal::draw(&lines())?;
                match terminal.next_event(next_frame)? {
                    Event::Quit => return Ok(()),
                    Event::Redraw => {}
                    Event::Deadline => break,
                }
            }
        }
        Ok(())
    }
}

fn print_lines(lines: &[String]) -> io::Result<()> {
    io::stdout().write_all((lines.join("\n") + "\n").as_bytes())
}
