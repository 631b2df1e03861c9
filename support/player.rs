//! Plays the roles for the tests, whose own `main` belongs to the harness.

fn main() {
    support::subprocess::play();
    eprintln!("Only the tests run this program.");
}
