//! A connection that is buffered in both directions.

use std::io::{self, BufRead, BufReader, BufWriter, Read, Write};

/// It sends what was written before it waits for more input, and when it is dropped.
pub struct Duplex<R, W: Write> {
    input: BufReader<R>,
    output: BufWriter<W>,
}

impl<R: Read, W: Write> Duplex<R, W> {
    pub fn new(input: R, output: W) -> Self {
        Duplex { input: BufReader::new(input), output: BufWriter::new(output) }
    }
}

impl<R: Read, W: Write> BufRead for Duplex<R, W> {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        if self.input.buffer().is_empty() {
            self.output.flush()?;
        }
        self.input.fill_buf()
    }

    fn consume(&mut self, count: usize) {
        self.input.consume(count);
    }
}

impl<R: Read, W: Write> Read for Duplex<R, W> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.fill_buf()?.read(buffer)?;
        self.consume(count);
        Ok(count)
    }
}

impl<R, W: Write> Write for Duplex<R, W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.output.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.output.flush()
    }
}
