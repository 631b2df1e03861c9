//! Reads of a file that is in the page cache.

use std::io::Write;
use std::os::unix::fs::FileExt;

use support::bench::{Figure, is_selected, on_cpus, show_nanos, two_cpus};
use support::laps;
use tokio::io::{AsyncReadExt, AsyncSeekExt};

use crate::report::{Report, Target};
use crate::service::{ARACHNE, TOKIO};

const NAME: &str = "4 KiB read of a cached file";
const FUTURE: &str = "as a future";
const BLOCK: usize = 4096;
const BLOCKS: usize = 256;

pub fn run(report: &mut Report) {
    if !is_selected(NAME) {
        return;
    }
    // The usual folder for such files may be a tmpfs.
    let mut file = tempfile::NamedTempFile::new_in(crate::profile_directory()).unwrap();
    file.write_all(&[7; BLOCK * BLOCKS]).unwrap();
    let peers = [ARACHNE, FUTURE, TOKIO, "std"].map(|it| (it, it));
    let figures = report.comparison(NAME, &peers, |peer| {
        [Figure::of(on_cpus(&two_cpus(), || samples(peer, file.reopen().unwrap()))).p50]
    });
    report.row(NAME, "p50", &figures, 0, show_nanos, Target::AtMost(1.3));
}

fn samples(peer: &str, file: std::fs::File) -> Vec<f64> {
    let (mut buffer, mut offsets) = ([0; BLOCK], (0..BLOCKS).cycle().map(|at| (at * BLOCK) as u64));
    let mut next = move || offsets.next().unwrap();
    match peer {
        ARACHNE => {
            let file = arachne::fs::File::from(file);
            arachne::run(|| laps!(40, BLOCKS, 1, file.read_exact_at(&mut buffer, next()).unwrap()))
        }
        FUTURE => arachne::Runtime::new().unwrap().block_on(async move {
            let file = arachne::fs::File::from(file);
            laps!(
                40,
                BLOCKS,
                1,
                assert_eq!(file.read_at_async(BLOCK, next()).await.unwrap().len(), BLOCK)
            )
        }),
        // It has no read at an offset.
        TOKIO => tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(async {
            let mut file = tokio::fs::File::from(file);
            laps!(10, BLOCKS, 1, {
                if next() == 0 {
                    file.rewind().await.unwrap();
                }
                file.read_exact(&mut buffer).await.unwrap();
            })
        }),
        _ => laps!(40, BLOCKS, 1, file.read_exact_at(&mut buffer, next()).unwrap()),
    }
}
